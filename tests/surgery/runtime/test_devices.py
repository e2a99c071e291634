from contextlib import contextmanager

import pytest
import torch

import ledger
import scanner
import surgery
from ledger import Refused, UsageError
from tests import tiny
from tests.surgery.tracked_models import ADA, QUICK_OPTIONS


def track_tiny_model(directory, model_type="llama", **config):
    ledger.init(tiny.save_checkpoint(directory, model_type, **config))
    return directory


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ({"model": "cpu", "lm_head": "disk"}, "offloading weights to the disk"),
        ("cuda:77", "can't use the device cuda:77"),
        ("gpu", "can't use the device gpu"),
        ("{model: 0}", "as JSON"),
    ],
)
def test_a_placement_that_cannot_work_is_refused(tmp_path, device, message):
    track_tiny_model(tmp_path)
    with pytest.raises(UsageError, match=message):
        surgery.open(tmp_path, device=device)


def test_a_model_that_auto_would_offload_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", lambda *_: {"cpu": 600_000})
    with pytest.raises(UsageError, match="offload"):
        surgery.open(track_tiny_model(tmp_path), device="sequential")


@contextmanager
def use_medium_precision():
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("lower_precision", [use_medium_precision, lambda: torch.autocast("cpu")])
def test_lower_precision_on_the_cpu_is_refused(tmp_path, lower_precision):
    tracked_model = surgery.open(track_tiny_model(tmp_path))
    for operation in (
        lambda: tracked_model.edit(ADA, **QUICK_OPTIONS),
        lambda: scanner.scan(tracked_model),
        lambda: scanner.trace(tracked_model, ADA.prompt, ADA.subject),
        lambda: surgery.compare(tmp_path, tmp_path),
        lambda: surgery.Trunk(tracked_model, 1).states([[2, 3]]),
    ):
        with lower_precision(), pytest.raises(Refused, match="measurements need"):
            operation()
