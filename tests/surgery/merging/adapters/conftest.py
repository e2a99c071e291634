import functools
import shutil

import pytest
import torch

import ledger
from tests import tiny
from tests.surgery.merging.adapters.reference import MODELS, save_adapter


@pytest.fixture(scope="session")
def get_checkpoint(tmp_path_factory):
    """The directory of a tiny model of `MODELS`, which tests must not change."""

    @functools.cache
    def get_checkpoint(name, dtype=torch.float32):
        kind, overrides = MODELS[name]
        return tiny.save_checkpoint(tmp_path_factory.mktemp(name), kind, dtype, num_hidden_layers=2, **overrides)

    return get_checkpoint


@pytest.fixture(scope="session")
def plain_adapter(get_checkpoint, tmp_path_factory):
    """A LoRA of rank 4 on the tied Llama's `q_proj` and `v_proj`."""
    return save_adapter(get_checkpoint("tied"), tmp_path_factory.mktemp("adapters") / "plain")


@pytest.fixture
def adapter(plain_adapter, tmp_path):
    return shutil.copytree(plain_adapter, tmp_path / "adapter")


@pytest.fixture
def repository(get_checkpoint, tmp_path):
    return ledger.init(tmp_path / "model", get_checkpoint("tied"))
