"""What every step in the registry must do."""

import json

import pytest

import ledger
from surgery.merging.methods.registry import METHODS
from surgery.models.loading import load_model
from surgery.transplant.expressions import Computed
from surgery.transplant.plan import plan_transplant
from surgery.transplant.steps.registry import STEPS, list_ops
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.transplant.helpers import UP, apply_steps, assert_refused

# Keys with which each op changes the model. `d` is a donor of the same shape.
EXAMPLES = {
    "copy": {"from": "d", "tensors": UP},
    "layer": {"from": "d", "layers": 1},
    "ffn": {"from": "d", "layers": 1},
    "attention": {"from": "d", "layers": 1},
    "stack": {"layers": ["0-3", "d:0"]},
    "drop_layers": {"layers": 1},
    "permute": {"layers": 1, "seed": 0},
    "select_neurons": {"neurons": "7-0"},
    "drop_neurons": {"neurons": 3},
    "scatter": {"from": "d", "layers": 1, "neurons": [3, 5]},
    "drop_experts": {"experts": 1},
    "scale": {"tensors": UP, "factor": 0.5},
    "cast": {"dtype": "float16", "tensors": UP},
    "zero": {"tensors": UP},
    "noise": {"tensors": UP, "std": 0.1},
    "interpolate": {"from": "d", "tensors": UP, "weight": 0.5},
}


def create_merge_example(method):
    models = ["d", {"parameters": {}}] if method.max_models > 1 else ["d"]
    examples = {"weight": 0.3, "t": 0.01, "density": 0.5, "scale": 2}
    parameters = {
        parameter.name: examples[parameter.name] for parameter in method.parameters if parameter.name in examples
    }
    if method.name == "model_stock":  # It stays at the base unless the offsets have something in common.
        models = ["d", "d"]
    return {"models": models, "parameters": parameters, "tensors": UP}


EXAMPLES |= {name: create_merge_example(method) for name, method in METHODS.items()}


@pytest.fixture(scope="module")
def unchanged_repositories(originals, tmp_path_factory):
    """A dense model, and a mixture of experts."""
    root = tmp_path_factory.mktemp("steps")
    return ledger.init(root / "host", originals[0]), ledger.init(tiny.save_checkpoint(root / "experts", "mixtral"))


@pytest.fixture
def unchanged_repository(unchanged_repositories, step):
    return unchanged_repositories[step["op"] == "drop_experts"]


@pytest.fixture(params=list_ops())
def step(request):
    return {"op": request.param, **EXAMPLES[request.param]}


def test_step_is_predicted_recorded_verified_and_undone(unchanged_repository, donor, step, tmp_path):
    repository = ledger.init(tmp_path / "host", unchanged_repository.folder)
    before = hash_files(repository.folder)
    predicted = apply_steps(repository, step, donor=donor, dry_run=True)
    assert hash_files(repository.folder) == before
    result = apply_steps(repository, step, donor=donor)
    assert [(e.name, e.provenance) for e in result.tensors] == [(e.name, e.provenance) for e in predicted.tensors]
    assert result.record.details["steps"][0]["op"] == step["op"]
    assert str(donor.parent) not in json.dumps(result.record.to_json())
    deep = repository.verify(deep=True, donors=[donor]).require().deep
    assert (deep["unchecked"], deep["recomputed"]) == ([], result.count("measured"))
    if result.config:
        load_model(repository.folder)
    repository.rollback()
    assert hash_files(repository.folder) == before and repository.verify(deep=True).ok


def test_step_declares_its_effects(unchanged_repository, donor, step):
    step_type = STEPS[list_ops().index(step["op"])]
    plan = plan_transplant(unchanged_repository.folder, {"donors": {"d": donor}, "steps": [step]})
    operations = {expression.operation for expression in plan.tensors.values() if isinstance(expression, Computed)}
    assert operations <= set(step_type.operations)
    assert ("num_hidden_layers" in plan.settings) == step_type.changes_stack


def test_step_refuses_an_unknown_key(unchanged_repository, donor, step):
    assert_refused(unchanged_repository, "`unknown`", step | {"unknown": 1}, donor=donor, error=ledger.UsageError)
