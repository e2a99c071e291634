import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest

import ledger
from ledger.operations import deep_verification
from tests import tiny


@pytest.fixture(autouse=True)
def declared_evaluators(monkeypatch):
    """The entry points of this checkout's pyproject.toml, whichever release's metadata is installed."""
    group = deep_verification.EVALUATOR_GROUP
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    evaluators = {name: EntryPoint(name, value, group).load() for name, value in project["entry-points"][group].items()}
    monkeypatch.setattr(deep_verification, "_load_evaluator", evaluators.get)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    return tiny.save_checkpoint(root / "host"), tiny.save_checkpoint(root / "donor", seed=1)


@pytest.fixture
def donor(originals):
    return originals[1]


@pytest.fixture
def repository(originals, tmp_path):
    repository = ledger.init(tmp_path / "host", originals[0])
    yield repository
    assert repository.verify(deep=True).ok
