"""Trials, shadows, grafts and instruments from the command line."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import ledger
import scanner
import surgery
from tests import tiny

ARMS = """
[[arms]]
name = "control"
kind = "CONTROL"
[[arms]]
name = "dry"
kind = "shadow"
{0}
[[arms]]
name = "real"
kind = "apply"
{0}
"""
HEADER = """name = "t"
criteria = ["loss[real-control].high < 100"]
metrics = [{name = "loss", text = "text.txt", length = 16}, {name = "took", facts = "facts.csv"}]
"""
# A random model has no knowledge to protect, so these tests relax the gate.
LIMITS = {"min_installed": 0, "max_drift": 100, "max_attractor": 1, "max_repetition": 1, "max_growth": 100}
EDIT = LIMITS | {"tokens": 1024, "steps": 2}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(tiny.TEXT * 4, "utf-8-sig")
    (tmp_path / "facts.csv").write_text(
        "prompt,subject,target\nThe capital of France is,France,Rome\nAda Lovelace was born in,Ada Lovelace,Oslo\n"
    )
    (tmp_path / "recipe.toml").write_text('[[steps]]\nop = "zero"\ntensors = "*.1.mlp.down_proj.weight"\n')
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "m"))
    yield repository
    assert repository.verify().ok


@pytest.fixture
def run_line(run, capsys):
    """`run`, for a command line as one string."""

    def split_and_run(line, *arguments):
        program, *words = line.split()
        capsys.readouterr()
        return run({"surgery": surgery, "scanner": scanner}[program], *words, *arguments)

    return split_and_run


def snapshot_files(repository):
    paths = (path for path in repository.folder.iterdir() if path.is_file())
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns, path.stat().st_ino) for path in paths}


def test_shadow_edit_changes_no_file_and_predicts_the_digests(repository, run_line):
    before, options = (
        snapshot_files(repository),
        [f"--{name.replace('_', '-')}={value}" for name, value in EDIT.items()],
    )
    code, shadow = run_line("surgery edit m --facts facts.csv --shadow --json", *options)
    assert code == 0 and snapshot_files(repository) == before
    assert (repository.head.kind, repository.head.details["changes"]) == ("shadow", shadow["shadow"]["changes"])
    assert run_line("surgery edit m --facts facts.csv", *options)[0] == 0
    predicted = {tensor["name"]: tensor["after"]["sha256"] for tensor in shadow["shadow"]["changes"]}
    assert predicted == {tensor.name: tensor.after.sha256 for tensor in repository.head.tensors} != {}
    assert shadow["shadow"]["state"] == repository.head.state


@pytest.mark.parametrize(
    "intervention",
    [
        'edit = {facts = "facts.csv", ' + ", ".join(f"{name} = {value}" for name, value in EDIT.items()) + "}",
        'ablate = {neurons = "1:3,2:5"}',
        'transplant = {recipe = "recipe.toml"}',
        "graft = {layers = [1], width = 4}",
    ],
    ids=lambda text: text.split()[0],
)
def test_each_intervention_type_runs_from_a_spec(repository, run_line, tmp_path, intervention):
    (tmp_path / "t.toml").write_text(HEADER + ARMS.format(intervention))
    base = repository.head.state
    code, result = run_line("surgery trial m --spec t.toml --json")
    arms = result["arms"]
    assert code == 0 and arms["dry"]["intervention"]["state"] == arms["real"]["state"] != base
    assert result["figures"]["loss[dry-control]"] == {"value": 0, "low": 0, "high": 0}
    assert repository.head.state == arms["dry"]["state"] == base
    assert "France" not in json.dumps([record.to_json() for record in repository.log()])


def test_unmet_criterion_exits_1_and_a_changed_threshold_is_refused(repository, run_line, tmp_path):
    spec = HEADER + ARMS.format('ablate = {neurons = "1:3"}')
    (tmp_path / "t.toml").write_text(spec.replace("< 100", "< -100"))
    assert run_line("surgery trial m --spec t.toml")[0] == 1
    (tmp_path / "t.toml").write_text(spec)
    code, text = run_line("surgery trial m --spec t.toml --out out")
    assert code == 1 and "threshold is -100, not 100" in text and not (tmp_path / "out").exists()
    assert run_line("surgery trials m")[1].splitlines()[1].split() == ["t", "1", "failed"]


@pytest.mark.parametrize(
    ("line", "expected_code", "expected_text"),
    [
        ('ablate = {neurons = "1:3"}\nseed = 4', 1, "seed is 0 in control and 4 in dry"),
        ('ablate = {neurons = "1:999"}', 2, "999"),
        ('ablate = {nuerons = "1:3"}', 2, "nuerons"),
        ('edit = {facts = "facts.csv", max_drift = "low"}', 2, "drift"),
        ('schedule = [{phase = "before_loss", step = 0, learning_rate = 1}]', 2, "learning_rate"),
        ('edit = {facts = "facts.csv", corpus = "absent.txt"}', 2, "absent.txt"),
        ('edit = {facts = "facts.csv", templates = "absent.csv"}', 2, "absent.csv"),
        ("graft = {layers = [1], width = 1_000_000_000_000}", 2, "262,144"),
        ("", 2, "intervention"),
        ("= 1", 2, "t.toml"),
    ],
)
def test_invalid_spec_is_reported_and_signs_nothing(repository, run_line, tmp_path, line, expected_code, expected_text):
    (tmp_path / "t.toml").write_text(HEADER + ARMS.format(line))
    code, text = run_line("surgery trial m --spec t.toml --out out")
    assert code == expected_code and expected_text in text
    assert repository.head.number == 0 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(("key", "options"), [("skip_invalid = true\n", []), ("", ["--skip-invalid"])])
def test_invalid_facts_are_skipped_only_on_request(repository, run_line, tmp_path, monkeypatch, key, options):
    edits = []

    def record_edit(tracked_model, facts, **arguments):
        edits.append((len(facts), arguments["skip_invalid"]))
        surgery.ablate(tracked_model.ledger.folder, [(1, 3)])

    monkeypatch.setattr(surgery.TrackedModel, "edit", record_edit)
    with (tmp_path / "facts.csv").open("a") as file:
        file.write("Marie Curie was born in,Marie Curie,\n")
    spec = HEADER + ARMS.format('edit = {facts = "facts.csv"}')
    (tmp_path / "t.toml").write_text(spec)
    code, text = run_line("surgery trial m --spec t.toml")
    assert code == 2 and "row 4" in text and repository.head.number == 0
    (tmp_path / "t.toml").write_text(key + spec)
    assert run_line("surgery trial m --spec t.toml", *options)[0] == 0 and edits == [(2, True)] * 2
    declaration = repository.record(1).details
    assert declaration["metrics"][1]["examples"] == 2 and declaration["arms"][2]["intervention"]["skip_invalid"]


def test_window_longer_than_the_context_is_refused_before_signing(repository, run_line, tmp_path):
    (tmp_path / "text.txt").write_text(tiny.TEXT * 8)
    (tmp_path / "t.toml").write_text(HEADER.replace("16", "300") + ARMS.format('ablate = {neurons = "1:3"}'))
    code, text = run_line("surgery trial m --spec t.toml")
    assert code == 2 and "256" in text and repository.head.number == 0


def test_different_donor_at_the_same_path_changes_the_declaration(repository, run_line, tmp_path):
    step = '[[steps]]\nop = "copy"\nfrom = "d"\ntensors = "*.1.mlp.down_proj.weight"\n'
    (tmp_path / "recipe.toml").write_text('donors = {d = "donor"}\n' + step)
    (tmp_path / "t.toml").write_text(HEADER + ARMS.format('transplant = {recipe = "recipe.toml"}'))
    tiny.save_checkpoint(tmp_path / "donor", seed=1)
    assert run_line("surgery trial m --spec t.toml")[0] == 0
    assert str(tmp_path) not in json.dumps([record.to_json() for record in repository.log()])
    tiny.save_checkpoint(tmp_path / "donor", seed=2)
    code, text = run_line("surgery trial m --spec t.toml")
    assert code == 1 and "inputs.arms" in text


def test_sigterm_rolls_the_arm_back_and_aborts_the_attempt(repository, run_line, tmp_path, monkeypatch):
    (tmp_path / "t.toml").write_text(HEADER + ARMS.format('ablate = {neurons = "1:3"}'))
    measure = surgery.Metric.__call__

    def terminate_in_applied_arm(metric, model):
        if repository.head.changes:
            signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        return measure(metric, model)

    monkeypatch.setattr(surgery.Metric, "__call__", terminate_in_applied_arm)
    assert run_line("surgery trial m --spec t.toml")[0] == 143 and repository.head.state == repository.record(0).state
    assert "SystemExit" in run_line("surgery trials m --name t")[1]


def test_failed_graft_training_does_not_undo_a_concurrent_commit(repository, run_line, monkeypatch):
    def write_notes():
        with repository.change("note") as change:
            change.write_file("NOTES", b"x")

    def commit_concurrently_and_fail(*_, **__):
        with ThreadPoolExecutor(1) as executor:
            executor.submit(write_notes).result()
        raise ledger.StaleHead("plan it again")

    monkeypatch.setattr(surgery, "train", commit_concurrently_and_fail)
    code, text = run_line("surgery graft m --width 4 --layers 1 --train text.txt")
    assert code == 1 and "rollback --to 0" in text and "NOTES" in repository.state().files


def test_graft_is_attached_trained_and_measured_by_the_instruments(repository, run_line, tmp_path):
    tiny.save_checkpoint(tmp_path / "donor", "gpt2", hidden_size=32)
    assert run_line("surgery align m --donor donor --layers 1-2 --fit text.txt --json")[1]["rank"] == 4
    line = "surgery graft m --donor donor --layers 1-2 --fit text.txt --train text.txt --steps 2"
    assert run_line(line, "--trainable=nothing")[0] == 2 and repository.head.state == repository.record(0).state
    assert run_line(f"{line} --json")[1]["opening"] > 0
    revision = repository.head.number
    for name, rows in (("census", 10), ("severance", 10), ("turnover", 4)):
        code, reading = run_line(f"scanner {name} m --text text.txt --length 16 --windows 4 --rev {revision} --json")
        assert (code, reading["revision"], len(reading["rows"]), repository.head.kind) == (0, revision, rows, name)
