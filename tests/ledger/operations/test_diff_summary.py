"""The summary that `diff` prints, and comparisons of two directories."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ledger
from ledger import diff
from ledger.operations.diff.json_keys import MAX_JSON_DEPTH, list_changed_keys
from tests.ledger.helpers import WEIGHTS_FILE, increment_tensors, make_weights, run_command, save_checkpoint

NAMES = [f"model.layers.{layer}.{module}.weight" for layer in range(12) for module in ("mlp.up", "attn.q")]


def get_section(text, title):
    """The rows under `title`, split into words."""
    section = next(block for block in text.split("\n\n") if block.startswith(title))
    return [line.split() for line in section.splitlines()[1:]]


@pytest.fixture
def base(tmp_path):
    return save_checkpoint(tmp_path / "base", make_weights())


@pytest.fixture
def compare(base, tmp_path):
    return lambda tensors, **options: diff(save_checkpoint(tmp_path / "new", tensors, **options), base)


def test_summary_has_totals_modules_layers_and_largest_movers(tmp_path):
    old = {name: np.ones((4, 4), "f4") for name in [*NAMES, "embed.weight"]}
    new = old | {name: old[name] + (index + 1) / 100 for index, name in enumerate(NAMES)}
    repository = ledger.init(save_checkpoint(tmp_path / "model", old))
    repository.commit("tuned", save_checkpoint(tmp_path / "tuned", new))
    text = run_command("diff", repository.folder).out

    def format_rms(percentages):
        return f"{np.sqrt(np.mean(np.square(percentages))):.3g}%"

    assert "24 of 25 tensors changed" in text and f"384 of 384 values moved, by {format_rms(range(1, 25))}" in text
    assert [row[:3] for row in get_section(text, "By module")[1:]] == [
        ["attn.q", "12", format_rms(range(2, 25, 2))],
        ["mlp.up", "12", format_rms(range(1, 25, 2))],
    ]
    assert [row[:3] for row in get_section(text, "By layer")[1:]] == [
        [f"model.layers.{layer}", "2", format_rms([2 * layer + 1, 2 * layer + 2])] for layer in range(12)
    ]
    *movers, rest = get_section(text, "Largest movers")[1:]
    assert [row[0] for row in movers] == NAMES[:-11:-1] and "14" in rest
    everything = run_command("diff", repository.folder, "--all").out
    assert [row[0] for row in get_section(everything, "Largest movers")[1:]] == NAMES[::-1]


def test_directories_and_revisions_give_the_same_entries(base, tmp_path):
    repository = ledger.init(tmp_path / "model", base)
    tensors = make_weights() | make_weights(1, "az") | {"b": np.ones(3, "f2")}
    del tensors["c"]
    new = save_checkpoint(tmp_path / "new", tensors, shards=2)
    (new / "config.json").write_text('{"model_type": "other"}')
    repository.commit("tuned", new)
    expected = repository.diff()
    assert {entry.name for entry in expected} == {None, *"abcdefghz"}
    assert diff(new, base) == diff(repository.folder, base, rev=1) == diff(new, repository.folder, base=0) == expected
    output = json.loads(run_command("diff", new, "--against", base, "--json").out)
    assert output == [entry.to_json() for entry in expected] and diff(new, repository.folder) == []


def test_against_reads_a_tracked_directorys_unrecorded_files(repository, base):
    save_checkpoint(repository.folder, make_weights() | make_weights(1, "a"))
    assert [entry.name for entry in diff(repository.folder, base)] == ["a"]
    assert diff(repository.folder, base, rev=0) == []


def test_difference_in_the_last_byte_of_a_large_tensor_is_found(tmp_path):
    values = np.zeros(300_000, "f4")
    old = save_checkpoint(tmp_path / "old", {"a": values, "empty": values[:0]})
    values[-1] = -0.0
    (entry,) = diff(save_checkpoint(tmp_path / "new", {"a": values, "empty": values[:0]}), old)
    assert entry.drift["changed"] == 1


def test_dropped_tensors_are_told_from_tied_and_renamed_ones(tmp_path):
    weights = make_weights(names=["embed", "mtp", "old_name"])
    old = save_checkpoint(tmp_path / "old", weights | {"head": weights["embed"]})
    new = save_checkpoint(tmp_path / "new", {"embed": weights["embed"], "new_name": weights["old_name"]})
    result = diff(new, old)
    assert {entry.name: entry.same_as for entry in result.dropped} == {"head": "embed", "mtp": None}
    assert [row[0] for row in get_section(str(result), "DROPPED")] == ["head", "mtp"]
    assert get_section(str(result), "Renamed") == [["old_name", "to", "new_name"]]
    assert [run_command("diff", new, "--against", old, *flag).code for flag in ([], ["--check"])] == [0, 1]


def test_missing_shard_drops_its_tensors(base, tmp_path):
    new = save_checkpoint(tmp_path / "new", make_weights(), shards=4)
    (new / "model-00001-of-00004.safetensors").unlink()
    assert {entry.name for entry in diff(new, base).dropped} == {"a", "e"}


@pytest.mark.parametrize("subdirectory", ["checkpoint-5", "backup"])
def test_copy_in_a_subdirectory_does_not_hide_a_dropped_tensor(compare, tmp_path, subdirectory):
    save_checkpoint(tmp_path / "new" / subdirectory, make_weights())
    assert [entry.name for entry in compare(make_weights(names="abcdefg")).dropped] == ["h"]


def test_new_nonfinite_values_are_flagged_in_changed_reshaped_and_added_tensors(compare, base, tmp_path):
    tensors = make_weights() | {"b": np.full(2, np.inf, "f2"), "z": np.full(3, np.nan, "f4")}
    tensors["a"][0, 0] = np.nan
    result = compare(tensors)
    assert {entry.name: entry.new_nonfinite for entry in result.nonfinite} == {"a": 1, "b": 2, "z": 3}
    assert [row[:2] for row in get_section(str(result), "NEW NON-FINITE")] == [["a", "1"], ["b", "2"], ["z", "3"]]
    assert run_command("diff", tmp_path / "new", "--against", base, "--check").code == 1
    del tensors["z"]
    repaired = run_command("diff", base, "--against", save_checkpoint(tmp_path / "new", tensors), "--check")
    assert repaired.code == 0 and "NON-FINITE" not in repaired.out


def test_conversion_without_loss_changes_no_tensor(compare):
    text = str(compare({name: values.astype("f8") for name, values in make_weights().items()}))
    assert "0 of 8 tensors changed" in text and "8 tensors converted from F32 to F64" in text


def test_copy_without_a_store_uses_the_recorded_drift_and_reports_what_is_unmeasured(repository, tmp_path):
    for _ in range(3):
        increment_tensors(repository, "a")
    published = ledger.open(repository.publish(tmp_path / "public"))
    assert published.diff(1, 2) == repository.diff(1, 2)
    assert [entry.name for entry in published.diff(0, 2).unmeasured] == ["a"]
    assert run_command("diff", published.folder, "--from", 0, "--to", 2, "--check").code == 1


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ('{"a": {"b": 1}}', '{"a": {"b": true}}', [{"path": ["a", "b"], "before": 1, "after": True}]),
        ('{"a": null}', '{"b": null}', [{"path": ["a"], "before": None}, {"path": ["b"], "after": None}]),
        ('{"a": [1]}', '{"a": [1, 2]}', [{"path": ["a"], "before": [1], "after": [1, 2]}]),
        ('[{"a": 1}]', '[{"a": Infinity}]', [{"path": [0, "a"], "before": 1, "after": "Infinity"}]),
        ('{"a": NaN, "b": 1}', '\ufeff{"b": 1,\r\n"a": NaN}', []),
        ("{}", "{", None),
        ("{}", "[" * (MAX_JSON_DEPTH + 1) + "]" * (MAX_JSON_DEPTH + 1), None),
        pytest.param("{}", "[" * 1_000_000, None, id="recursion"),
    ],
)
def test_changed_keys(old, new, expected):
    assert list_changed_keys(old.encode(), new.encode()) == expected


def test_changed_keys_are_printed_as_text_with_the_difference_in_view(base, tmp_path):
    new = save_checkpoint(tmp_path / "new", make_weights())
    (base / "config.json").write_text(json.dumps({"template": "x" * 500 + "old"}))
    (new / "config.json").write_text(json.dumps({"template": "x" * 500 + "new", "\x1b[2J": 1e999}))
    text = run_command("diff", new, "--against", base).out
    assert 'xold" -> ...' in text and 'xnew"' in text and "\x1b" not in text and "+ \\x1b[2J" in text
    assert len(json.loads(run_command("diff", new, "--against", base, "--json").out)[0]["keys"]) == 2


def test_training_state_is_not_compared(base, tmp_path):
    new = save_checkpoint(tmp_path / "new", make_weights())
    save_file(make_weights(), new / "optimizer.safetensors")
    assert diff(new, base) == []


def test_side_that_is_no_model_is_a_usage_error(base, tmp_path):
    truncated = save_checkpoint(tmp_path / "truncated", make_weights())
    (truncated / WEIGHTS_FILE).write_bytes((base / WEIGHTS_FILE).read_bytes()[:-1])
    (tmp_path / "empty").mkdir()
    for name in ("truncated", "empty", "absent"):
        result = run_command("diff", base, "--against", tmp_path / name)
        assert result.code == 2 and str(tmp_path / name) in result.err
    assert run_command("diff", base, "--against", base, "--from", 0).code == 2
