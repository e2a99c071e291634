import pytest

from ledger import UsageError
from surgery.data import tables

EXPECTED = [("Olá, São Paulo", "1.50"), ("NA", "007")]
FIRST, SECOND = '{"prompt": "Olá, São Paulo", "answer": 1.50}', '{"Prompt": "NA", "answer": "007", "note": null}'


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(row.get_text("prompt"), row.get_text("answer")) for row in tables.read_table(path, ("prompt", "answer"))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", 'prompt,answer\n"Olá, São Paulo",1.50\nNA,007'),
        ("excel.CSV", "\ufeffsep=;\r\nPrompt;ANSWER;;\r\nOlá, São Paulo;1.50;;\r\n;;;\r\nNA;007;;\r\n"),
        ("titled.csv", 'My prompts, May\n\n answer , prompt\n1.50, "Olá, São Paulo"\n\n007, NA \n'),
        ("indexed.tsv", "\tprompt\tanswer\r0\tOlá, São Paulo\t1.50\r1\tNA\t007\r"),
        ("joined.txt", "prompt|answer\nOlá, São Paulo|1.50\n\ufeffprompt|answer\nNA|007\n"),
        ("pasted.csv", "prompt;answer\nOlá,\xa0São\xa0Paulo;1.50\nNA;007"),
        ("list.json", f"\ufeff[{FIRST},\n{SECOND}]"),
        ("wrapped.json", f'{{"version": 1, "rows": [{FIRST}, {SECOND}]}}'),
        ("lines.jsonl", f"{FIRST}\r\n\r\n{SECOND}\r\n"),
        ("no-suffix", f"{FIRST}\n{SECOND}"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", "prompt,answer\n", "no rows"),
        ("a.csv", "question,reply\na,b\n", "no header"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "'answer' appears twice"),
        ("a.csv", "prompt,answer\na,b\n\nc, d,e\n", "row 4: more cells"),
        ("a.csv", 'prompt,answer\na,b\n"c,d\ne,f\n', "row 3: not valid CSV"),
        ("a.csv", "prompt,answer\na\n", "row 2: `answer` is missing"),
        ("a.csv", "prompt,answer\nOlá,b\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.jsonl", FIRST + '\n{"prompt": }', "line 2, column 12"),
        ("a.json", '[{"prompt": "a", "answer": "b", "answer": "c"}]', "'answer' appears twice"),
        ("a.json", '[{"prompt": "a", "answer": true}]', "row 1: `answer` must be text"),
        ("a.json", '[{"prompt": "\\ud800", "answer": "b"}]', "surrogate"),
        ("a.json", '["a"]', "row 1: expected an object"),
        pytest.param("a.json", "[" * 200_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        read(tmp_path, name, content)


@pytest.mark.parametrize(("limit", "value"), [("MAX_BYTES", 20), ("MAX_ROWS", 1)])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(UsageError, match="the limit"):
        read(tmp_path, "a.csv", "prompt,answer\na,b\nc,d\n")


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"absent\.csv"):
        tables.read_table(tmp_path / "absent.csv", ("prompt",))


def test_a_table_may_have_one_column(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text('Prompt\n"One, two"\nThree; four\n')
    assert [row.get_text("prompt") for row in tables.read_table(path, ("prompt",))] == ["One, two", "Three; four"]
    assert read(tmp_path, "titled.csv", "Prompt\nprompt,answer\na,b\n") == [("a", "b")]
