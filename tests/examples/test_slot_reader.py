import ast
import importlib
import json
from pathlib import Path

import pytest
import torch

import ledger
import scanner
import surgery
from tests import tiny

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples" / "slot_reader"


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    return importlib.import_module("study")


@pytest.mark.slow
def test_the_tiny_study_records_every_verdict_and_runs_the_trunk_once(study, tmp_path, monkeypatch, capsys):
    rows, states = [], surgery.Trunk.states
    monkeypatch.setattr(surgery.Trunk, "states", lambda trunk, batch: rows.extend(batch) or states(trunk, batch))
    study.main(["--tiny", "--out", str(tmp_path / "out"), "--model", str(tiny.save_checkpoint(tmp_path / "model"))])
    trials = json.loads((tmp_path / "out/summary.json").read_text())["trials"]
    assert list(trials)[:3] == ["positive-control", "mixer-2", "bank-2"]
    assert list(trials)[-2:] == ["word-attention", "words-read-slots"]
    assert ("bank-3" in trials) == trials["bank-2"]["passed"]
    output = capsys.readouterr().out
    assert all(word in output for word in ("share", "cut", "turnover[added]", "block.feedback.0"))

    trunk = surgery.Trunk(surgery.open(tmp_path / "out/trunk"), 3)
    rerun = study.Study(tmp_path / "again", trunk, study.TINY, seed=0)
    assert len(rows) == len(set(map(tuple, rows))) == study.TINY.train + 2 * study.TINY.test
    assert rerun.run_trial("kept", "block.banks", study.head.build_reader, [ledger.Criterion("wild[added]", ">=", 0)])
    assert len(rerun.specimen.model.block.banks) == 2
    assert all(ledger.verify(tmp_path / name).ok for name in ("out/head", "out/trunk", "again/head"))


def test_each_addition_initially_leaves_the_output_unchanged(study, tmp_path):
    head = study.head
    specimen = surgery.Specimen.create(tmp_path, head.Head(16, 32))
    inputs = torch.randn(3, 6, 17), torch.ones(3, 6, dtype=torch.bool)
    before = specimen.model(*inputs)
    builders = {"banks": head.build_reader, "mixers": head.build_slot_mixer, "feedback": head.build_reader}
    for list_path, build in [
        *((f"block.{name}", build) for name, build in builders.items()),
        ("words.blocks", head.build_word_block),
        ("words.hints", head.Hint),
    ]:
        study.add_sublayer(list_path, build, specimen)
        assert torch.equal(specimen.model(*inputs), before)
    assert study.compute_word_turnover(specimen.model, dict(zip(("states", "mask"), inputs, strict=True))) == [0, 0, 0]
    assert specimen.ledger.verify().ok


def test_pointers_mark_the_spans_and_wild_names_are_unseen(study):
    task, names = study.task, []
    for wild in (False, True):
        prompts = task.generate_prompts(300, wild=wild, seed=0)
        names.append({word.lower() for words, (start, end, _, _) in prompts for word in words[start : end + 1]})
        relations = {*task.PERSON_RELATIONS.split(", "), *task.ORGANISATION_RELATIONS.split(", ")}
        share = sum(" ".join(words[start : end + 1]) in relations for words, (_, _, start, end) in prompts) / 300
        assert 0.8 < share < 1 if wild else share == 1
    assert not names[0] & names[1]


def test_the_cue_occurs_only_in_the_fact_that_is_pointed_to(study):
    for words, pointers in study.task.generate_prompts(300, wild=False, seed=0):
        indices = [index for index, word in enumerate(words[:-1]) if word == words[-1]]
        assert words.count(";") == 3 and indices
        assert all(min(pointers) <= index <= max(pointers) for index in indices)


def test_only_the_positive_control_reads_the_cued_fact(study):
    model, mask = study.head.Head(16, 32), torch.ones(3, 6, dtype=torch.bool)
    states = torch.randn(3, 6, 17)
    changed = torch.cat([states[..., :-1], torch.randn(3, 6, 1)], -1)
    assert torch.equal(model(states, mask), model(changed, mask))
    model.words.hints.append(study.head.Hint(32))
    assert not torch.equal(model(states, mask), model(changed, mask))


def test_the_study_uses_the_public_api_alone():
    packages = {package.__name__: package for package in (ledger, surgery, scanner)}
    for node in (node for path in EXAMPLE_DIRECTORY.glob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_") or node.attr == "__init__"
            if package := packages.get(getattr(node.value, "id", None)):
                assert node.attr in package.__all__
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
            assert all(module in packages for module in modules if module.split(".")[0] in packages)
