import json
import shutil

import pytest

import ledger
from surgery.transplant.assembler import assemble
from surgery.transplant.plan import plan_transplant
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.transplant.helpers import (
    UP,
    apply_steps,
)


def test_dry_run_predicts_the_record_and_writes_nothing(repository, donor, tmp_path):
    steps = {"op": "stack", "layers": ["d:0", "2-3"]}, {"op": "zero", "tensors": UP}, {"op": "permute", "seed": 0}
    before = sorted(tmp_path.rglob("*")), hash_files(repository.folder)
    predicted = apply_steps(repository, *steps, donor=donor, dry_run=True)
    assemble(tmp_path / "new", {}, source=donor, dry_run=True)
    assert predicted.record is None and (sorted(tmp_path.rglob("*")), hash_files(repository.folder)) == before
    recorded = apply_steps(repository, *steps, donor=donor)
    assert [(e.name, e.provenance) for e in predicted.tensors] == [(e.name, e.provenance) for e in recorded.tensors]


def test_conditions_decide_the_commit(repository):
    recipe = {"require": ["kl < 1e-6", "top1_agreement >= 1"], "prompts": ["The capital of France is Paris"]}
    before = hash_files(repository.folder)
    with pytest.raises(ledger.Refused, match="kl < 1e-06"):
        assemble(repository.folder, recipe | {"steps": [{"op": "permute", "seed": 0, "only": "*up_proj*"}]})
    assert hash_files(repository.folder) == before and repository.head.number == 0
    record = assemble(repository.folder, recipe | {"steps": [{"op": "permute", "seed": 0}]}).record
    assert record.details["figures"]["kl"] < 1e-6 and "France" not in json.dumps(record.to_json())
    assert json.loads(repository.attachment(record, "prompts")) == recipe["prompts"]


def test_recipe_with_a_bom_crlf_and_a_path_from_home(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "prompts.txt").write_text("Paris\n")
    text = '\ufeffprompts = "~/prompts.txt"\r\n[[steps]]\r\nop = "drop_layers"\r\nlayers = 3\r\n'
    (tmp_path / "recipe.toml").write_bytes(text.encode())
    plan = plan_transplant(repository.folder, tmp_path / "recipe.toml")
    assert (plan.prompts, plan.settings) == (("Paris",), {"num_hidden_layers": 3})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('[donors]\nrequire = "kl < 0"', "`require`"),
        ('[[steps]]\nop = "zero"\ntensors = "*"\nrequire = ["kl < 0"]', "`require`"),
        ("merge_method: passthrough", "TOML"),
        ("steps = " + "[" * 5000, "TOML"),
        ("", "`steps`"),
    ],
    ids=range(5),
)
def test_invalid_recipe_file_is_refused(repository, tmp_path, text, named):
    (tmp_path / "recipe.toml").write_text(text)
    with pytest.raises(ledger.UsageError, match=named):
        assemble(repository.folder, tmp_path / "recipe.toml")


def test_plan_is_a_value_that_goes_stale(repository, donor):
    plan = plan_transplant(
        repository.folder, {"donors": {"d": donor}, "steps": [{"op": "ffn", "from": "d", "layers": 1}]}
    )
    assert repository.head.number == 0
    with repository.change(plan.message, details=plan.details, base=plan.base) as change:
        plan.stage(change)
    assert len(change.record.tensors) == 3
    with pytest.raises(ledger.StaleHead), repository.change(plan.message, base=plan.base):
        pass


@pytest.mark.parametrize("step", [{"op": "copy"}, {"op": "interpolate", "weight": 0.5}])
def test_donor_that_changes_after_planning_is_refused(repository, donor, tmp_path, step):
    other = shutil.copytree(donor, tmp_path / "other")
    plan = plan_transplant(repository.folder, {"donors": {"d": other}, "steps": [step | {"from": "d", "tensors": UP}]})
    tiny.save_checkpoint(other, seed=2)
    with pytest.raises(ledger.IntegrityError), repository.change(plan.message) as change:
        plan.stage(change)
    assert repository.head.number == 0
