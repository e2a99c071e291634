"""Which records and other models are a revision's ancestors, and how they are drawn."""

import json

import pytest

import ledger
import surgery
from ledger.report.lineage import tracing
from ledger.report.privacy import redact_paths
from tests.ledger.helpers import WEIGHTS_FILE, flip_bit, increment_tensors, run_command
from tests.ledger.lineage.helpers import TENSOR_NAMES, build_merge_config, save_adapter, save_model
from tests.ledger.remotes.helpers import Team


def list_edges(lineage):
    return [(step.label, step.previous, [(i.role, str(i.source)) for i in step.inputs]) for step in lineage.steps]


def test_drawing_has_the_base_the_run_the_merge_and_the_adapter(derived):
    assert run_command("lineage", derived.folder).out.splitlines() == [
        f"Lineage of derived at revision 7 ({derived.head.digest[:12]})",
        "",
        "╭─○ base: org/base@93efa2f097d5",
        "●  0     init       Start from org/base@93efa2f097d5 (2 tensors, 1 file)",
        "│",
        "●  1..3  fine-tune  3 records, the last: Step 3 of sft",
        "│",
        "├─○ parent: other",
        f"●  6     merge      {derived.record(6).message} (2 tensors)",
        "│",
        "├─○ adapter: lora",
        "●  7     adapter    Merge the adapter lora (1 tensor)",
    ]
    steps = json.loads(run_command("lineage", derived.folder, "--json", "--all").out)["steps"]
    assert [(step["revision"], step["previous"]) for step in steps] == [
        (0, None),
        (1, 0),
        (2, 1),
        (3, 2),
        (6, 3),
        (7, 6),
    ]
    assert steps[-1]["inputs"][0]["digests"]["weights"] == derived.head.details["adapter"]["weights"]


def test_revision_selects_the_changes_in_force(edited):
    edited.rollback(to=1)
    edited.tag("undone")
    edited.rollback(to=3)
    for revision, expected in ((2, [0, 1, 2]), ("undone", [0, 1]), (None, [0, 1, 2, 3])):
        assert [step.revision for step in edited.trace_lineage(revision).steps] == expected
    assert run_command("lineage", edited.folder, "--rev", 99).code == 2


def test_undone_revision_is_an_ancestor_if_a_tensor_was_copied_from_it(edited):
    edited.rollback(to=1)
    with edited.change("copy") as change:
        change.copy("b", edited.source("b", 2))
    lineage = edited.trace_lineage()
    assert list_edges(lineage) == [("0", None, []), ("1", 0, []), ("2", 1, []), ("5", 1, [("donor", "2")])]
    assert [[step.revision for step in branch] for branch in lineage.branches] == [[0, 1, 5], [2]]
    assert "├─○ donor: revision 2" in str(lineage) and "╭─○ base: revision 1" in str(lineage)


def test_rebased_rollback_undoes_only_its_own_records(edited, tmp_path):
    team = Team(tmp_path, edited, tmp_path / "remote")
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "d")
    edited.rollback(to=1)
    edited.pull(team.url)
    assert [step.records[0].message for step in edited.trace_lineage().steps[1:]] == ["bump a", "bump d"]


def test_merge_has_only_its_parents_as_ancestors(tmp_path):
    repository, tracked = (ledger.init(save_model(tmp_path / name, seed)) for seed, name in enumerate(("m", "tracked")))
    adapted = f"{save_model(tmp_path / 'plain', 5)}+{save_adapter(tmp_path / 'lora')}"
    config = build_merge_config(tracked.folder) | {"merge_method": "task_arithmetic", "base_model": adapted}
    expected = {("parent", f"tracked@{tracked.head.digest[:12]}"), ("base", "plain"), ("adapter", "lora")}
    for directory, label in ((repository.folder, "1"), (tmp_path / "new", "0")):
        surgery.merge(directory, config)
        ((*step, inputs),) = list_edges(ledger.open(directory).trace_lineage())
        assert step == [label, None] and set(inputs) == expected


def test_merge_of_an_earlier_revision_skips_the_later_ones(tmp_path):
    repository = ledger.init(save_model(tmp_path / "model"))
    for _ in range(3):
        increment_tensors(repository, TENSOR_NAMES[0])
    surgery.merge(repository.folder, build_merge_config(f"{repository.folder}@1", f"{repository.folder}@2"))
    assert list_edges(repository.trace_lineage())[-2:] == [("2", 1, []), ("4", 2, [("parent", "1")])]


def test_patch_is_an_input(edited, tmp_path):
    edited.export(tmp_path / "edit.patch")
    edited.checkout(tmp_path / "theirs", 2)
    record = ledger.apply(tmp_path / "theirs", tmp_path / "edit.patch")
    (origin,) = ledger.open(tmp_path / "theirs").trace_lineage().origins
    assert origin.version == record.details["patch"] and dict(origin.digests)["ledger"] == edited.record(0).digest


@pytest.mark.parametrize("is_present", [True, False])
def test_adapter_directory_names_its_base_without_the_path(tmp_path, is_present):
    base = save_model(tmp_path / "private" / "base") if is_present else tmp_path / "private" / "base"
    repository = ledger.init(save_adapter(tmp_path / "lora", base=str(base)))
    (repository.folder / "README.md").write_text("text")
    repository.commit("describe")
    assert list_edges(repository.trace_lineage()) == [("0", None, [("base", "base")]), ("1", 0, [])]
    assert str(base.parent) not in repository.report(tmp_path / "report.html").read_text()


def test_long_history_is_condensed_and_keeps_every_record(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_STEP_COUNT", 4)
    monkeypatch.setattr(tracing, "_RECENT_STEP_COUNT", 2)
    repository = ledger.init(save_model(tmp_path / "model"))

    def list_steps_after(kinds):
        for kind in kinds:
            number = repository.head.number + 1
            details = {"adapter": {"origin": f"lora{number}", "config": "", "weights": ""}} if kind == "merge" else {}
            with repository.change("message", kind=kind, details=details) as change:
                change.write_file("counter", str(number).encode())
        return [(step.label, step.kind) for step in repository.trace_lineage().steps]

    assert list_steps_after(["edit"] * 5) == [("0", "init"), ("1..5", "edit")]
    assert list_steps_after(["retract", "edit", "retract"]) == [("0", "init"), ("1..8", "mixed")]
    assert list_steps_after(["merge"] * 12) == [("0", "init"), ("1..18", "mixed"), ("19", "adapter"), ("20", "adapter")]
    lineage = repository.trace_lineage()
    assert len(lineage.origins) == 12 and "3 other inputs" in str(lineage)
    assert [record.number for step in lineage.steps for record in step.records] == list(range(21))


def test_users_text_and_unknown_details_stay_text(repository):
    details = {"merge": {}, "adapter": 1, "made_with": "x", "made": {"a": 5}, "source": "/home/user"}
    with repository.change("red \x1b[31m\n\u202e" + "x" * 500, kind="merge", details=details) as change:
        change.write("a", change.read("a") + 1)
    lines = run_command("lineage", repository.folder).out.splitlines()
    assert lines == str(repository.trace_lineage()).splitlines() and len(lines) == 5
    assert "red \\x1b[31m\\n\\u202e" in lines[-1] and len(lines[-1]) < 150


def test_directory_that_does_not_verify_gets_no_output(repository, tmp_path):
    flip_bit(repository.folder / WEIGHTS_FILE, "a")
    result = run_command(
        "lineage", repository.folder, "--cyclonedx", tmp_path / "a.json", "--in-toto", tmp_path / "b.json"
    )
    assert (result.code, result.out) == (1, "") and not list(tmp_path.glob("*.json"))


@pytest.mark.parametrize(
    "path",
    [
        "/home/ada/x",
        "~/x",
        "../x",
        "C:\\Users\\ada",
        "file:///x",
        "ada@host:x",
        "host:/x",
        "events.out.tfevents.1.host",
    ],
)
def test_local_paths_are_redacted(path):
    assert redact_paths(f"from {path}, data='{path}'") == "from [path], data='[path]'"


def test_public_names_are_not_redacted():
    text = "org/name@93efa2f text_encoder/model.safetensors https://example.org/a/b train / eval 1/2/3 </b> note: x"
    assert redact_paths(text) == text
