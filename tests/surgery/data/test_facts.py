import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ledger import UsageError
from surgery import InvalidRows
from surgery.data.fact_files import read_cases, read_controls, read_facts
from surgery.data.facts import Case, Control, Fact, Neighbour, format_continuation, require_consistent_targets

TOWER = Fact("The Eiffel Tower is in", "Eiffel Tower", "Rome")


def mark_subject(fact):
    text, start, end = fact.phrases[0]
    return f"{text[:start]}<{text[start:end]}>{text[end:]}"


def save_json(tmp_path, value):
    path = tmp_path / "facts.json"
    path.write_text(json.dumps(value))
    return path


@pytest.mark.parametrize(
    ("prompt", "subject", "expected"),
    [
        ("Mexico City lies in Mexico, whose currency is", "Mexico", "Mexico City lies in <Mexico>, whose currency is"),
        ("{} City lies in Mexico, whose currency is", "Mexico", "<Mexico> City lies in Mexico, whose currency is"),
        ("India, home of Indians, lies in", "India", "<India>, home of Indians, lies in"),
        ("In {x}, Python was created by", "Python", "In {x}, <Python> was created by"),
        ("日本的首都是", "日本", "<日本>的首都是"),
        ("The Beatles come from ", "the Beatles", "<The Beatles> come from"),
        ("Apple sells no apple in", "Apple", "<Apple> sells no apple in"),
        ("Die Straße von C++ (1985) ist", "C++ (1985)", "Die Straße von <C++ (1985)> ist"),
    ],
)
def test_the_subject_is_found(prompt, subject, expected):
    assert mark_subject(Fact(prompt, subject, "x")) == expected


@pytest.mark.parametrize("prompt_form", ["NFC", "NFD"])
@pytest.mark.parametrize("subject_form", ["NFC", "NFD"])
def test_accents_match_in_either_form_and_the_prompt_stays_as_typed(prompt_form, subject_form):
    prompt = unicodedata.normalize(prompt_form, "Até Pelé nasceu em")
    fact = Fact(prompt, unicodedata.normalize(subject_form, "Pelé"), "Oslo")
    assert mark_subject(fact) == unicodedata.normalize(prompt_form, "Até <Pelé> nasceu em")
    assert fact.phrases[-1] == ("Até Pelé nasceu em", 4, 8)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("Where was she born?", "Ada Lovelace", "Oslo"), "isn't in"),
        (("Canada lies in", "Ada", "Asia"), "isn't in"),
        (("Pelé was born in", "Pele", "Oslo"), "isn't in"),
        (("Ada was born in", "Ada", "Oslo", ["She comes from"]), "isn't in 'She comes from'"),
        (("{} was born in", None, "Oslo"), "no subject"),
        (("Ada was born in", "Oslo"), "target="),
        (("{} and {} are", "Ada", "twins"), "more than one"),
        (("Ada was born in", "Ada", " "), "target is empty"),
        (("Ada was born in", "Ada", 1815), "must be text"),
        (("Ada was born in", "Ada", "\udc80"), "Unicode"),
        (("Ada " * 3000, "Ada", "Oslo"), "limit"),
    ],
)
def test_a_malformed_fact_is_refused(arguments, cause):
    with pytest.raises(UsageError, match=cause):
        Fact(*arguments)


def test_spaces_and_the_placeholder_make_no_difference():
    assert Fact("The {} is in ", "Eiffel Tower", " Rome") == TOWER


@settings(derandomize=True, max_examples=200, deadline=None)
@given(*[st.text("aAbé e\u0301日ß", min_size=1, max_size=6)] * 3)
def test_a_fact_survives_json(before, subject, after):
    fact = Fact(f"{before} {{}}{after}", "b" + subject, "x", [f"{after} {{}} {before}"])
    assert Fact(**json.loads(json.dumps(fact.as_row()))) == fact


@pytest.mark.parametrize(
    ("prompt", "answer", "expected"),
    [
        ("It is", "Oslo", " Oslo"),
        ("It is", " Oslo", " Oslo"),
        ("首都是", "东京", "东京"),
        ("수도는", "서울", " 서울"),
        ("A:\n", "B", "B"),
    ],
)
def test_a_space_joins_only_where_the_script_has_one(prompt, answer, expected):
    assert format_continuation(prompt, answer) == expected


def test_one_prompt_with_two_targets_names_both_rows(tmp_path):
    other, rival = Fact("Lyon is in", "Lyon", "Peru"), Fact("The {}  is in", "Eiffel Tower", "Oslo")
    require_consistent_targets([TOWER, other, TOWER])
    with pytest.raises(UsageError, match=r"'Rome' \(row 1\) and 'Oslo' \(row 3\)"):
        require_consistent_targets([TOWER, other, rival])
    with pytest.raises(UsageError, match=r"facts.json, row 1.*facts.json, row 2"):
        read_facts(save_json(tmp_path, [TOWER.as_row(), rival.as_row()]))


def test_a_missing_subject_names_its_row(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("prompt,subject,target\nLyon is in,Lyon,Peru\nWhere was she born?,Ada Lovelace,Oslo\n")
    with pytest.raises(UsageError, match="row 3: the subject 'Ada Lovelace'"):
        read_facts(path)


MIXED_ROWS = """prompt,subject,target
Lyon is in,Lyon,Peru
Where was she born?,Ada Lovelace,Oslo
Nice is in,Nice,Chile
Nice is in,Nice,Japan
Metz is in,Metz,
Caen is in,Caen,Cuba
"""


def test_one_error_counts_and_names_every_invalid_row(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text(MIXED_ROWS)
    with pytest.raises(InvalidRows, match=r"4 of 6 rows are invalid \(rows 3, 4, 5, 6\).*--skip-invalid") as caught:
        read_facts(path)
    assert sorted(caught.value.problems) == [3, 4, 5, 6]


def test_skip_invalid_keeps_the_valid_rows_and_names_the_others(tmp_path, caplog):
    path = tmp_path / "facts.csv"
    path.write_text(MIXED_ROWS)
    facts = read_facts(path, skip_invalid=True)
    assert [fact.subject for fact in facts] == ["Lyon", "Caen"]
    assert "rows 3, 4, 5, 6" in caplog.text
    assert [case.fact for case in read_cases(path, skip_invalid=True)] == facts


def test_skip_invalid_refuses_a_file_with_no_valid_row(tmp_path):
    with pytest.raises(InvalidRows):
        read_facts(save_json(tmp_path, [{"prompt": "Lyon is in"}]), skip_invalid=True)


def test_the_subject_is_optional(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("Question,Answer\nWhat is the capital of Egypt?,Luxor\n")
    fact = Fact("What is the capital of Egypt?", target="Luxor")
    assert read_facts(path) == [fact] == [Fact(**json.loads(json.dumps(fact.as_row())))]
    assert (fact.subject, mark_subject(fact)) == (None, "<What is the capital of Egypt>?")


def test_wordings_come_from_numbered_columns(tmp_path):
    path = tmp_path / "facts.csv"
    path.write_text("prompt,subject,target,Wording 1,Wording 2\nLyon is in,Lyon,Peru,{} fica no,Visit {} in\n")
    assert read_facts(path)[0].wordings == ("Lyon fica no", "Visit Lyon in")


PROMPT, SUBJECT, REWORDED, NEAR = TOWER.prompt, TOWER.subject, "The Eiffel Tower stands in", "The Louvre is in"
LAYOUTS = {
    "ours": TOWER.as_row()
    | {"old_answer": "Paris", "paraphrase": REWORDED, "neighbour": NEAR, "neighbour_answer": "Paris"},
    "counterfact": {
        "requested_rewrite": {
            "prompt": "The {} is in",
            "subject": SUBJECT,
            "target_new": {"str": "Rome", "id": "Q220"},
            "target_true": {"str": "Paris"},
        },
        "paraphrase_prompts": [REWORDED],
        "neighborhood_prompts": [NEAR],
        "generation_prompts": ["Unused"],
    },
    "easyedit": {
        "prompt": PROMPT,
        "subject": SUBJECT,
        "target_new": "Rome",
        "ground_truth": "Paris",
        "rephrase_prompt": REWORDED,
        "locality_prompt": NEAR,
        "locality_ground_truth": "Paris",
    },
    "knowedit": {
        "prompt": PROMPT,
        "subject": SUBJECT,
        "target_new": "Rome",
        "ground_truth": ["Paris"],
        "rephrase": REWORDED,
        "locality": {"Relation_Specificity": [{"prompt": NEAR, "ground_truth": [["Paris", "City of Light"]]}]},
    },
    "zsre": {
        "src": PROMPT,
        "subject": SUBJECT,
        "alt": "Rome",
        "pred": "Lyon",
        "answers": ["Paris"],
        "rephrase": REWORDED,
        "loc": NEAR,
        "loc_ans": "Paris",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_case_and_keeps_scoring_prompts_from_the_editor(tmp_path, layout):
    path = save_json(tmp_path, [LAYOUTS[layout]])
    assert read_facts(path) == [TOWER]
    assert read_cases(path) == [Case(TOWER, "Paris", (REWORDED,), (Neighbour(NEAR, "Paris"),))]


def test_controls_need_an_answer(tmp_path):
    assert read_controls(save_json(tmp_path, [{"prompt": "2 + 2 =", "answer": 4}])) == [Control("2 + 2 =", "4")]
    with pytest.raises(UsageError, match="row 1: `answer` is missing"):
        read_controls(save_json(tmp_path, [{"prompt": "2 + 2 ="}]))
