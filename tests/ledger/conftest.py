import pytest

import ledger
from tests.ledger import helpers


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Each test is a new user."""
    monkeypatch.setenv("LEDGER_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def directory(tmp_path):
    return helpers.save_checkpoint(tmp_path / "model", helpers.make_weights())


@pytest.fixture
def repository(directory):
    return ledger.init(directory)


@pytest.fixture
def sharded(tmp_path):
    return ledger.init(helpers.save_checkpoint(tmp_path / "sharded", helpers.make_weights(), shards=2))


@pytest.fixture
def edited(repository):
    """Records 1 to 3 change tensors a, b and c."""
    for name in "abc":
        helpers.increment_tensors(repository, name)
    return repository
