import os

import pytest

import ledger
import surgery
from tests.ledger.helpers import increment_tensors
from tests.ledger.lineage.helpers import TENSOR_NAMES, build_merge_config, save_adapter, save_cached_model, save_model


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def derived(tmp_path):
    """A Hub base (0), checkpoints (1 to 3), an undone change (4, 5), a merge (6) and an adapter (7)."""
    repository = ledger.init(tmp_path / "derived", save_cached_model(tmp_path))
    for step in (1, 2, 3):
        checkpoint = save_model(tmp_path / f"checkpoint-{step}", seed=step)
        repository.commit(f"Step {step} of sft", checkpoint, details={"run": "sft", "step": step})
    increment_tensors(repository, TENSOR_NAMES[0])
    repository.rollback()
    surgery.merge(repository.folder, build_merge_config(repository.folder, save_model(tmp_path / "other", seed=9)))
    surgery.merge_adapter(repository.folder, save_adapter(tmp_path / "lora"))
    return repository
