import importlib
from pathlib import Path

import numpy as np

import ledger

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "examples"


def test_example_finds_the_nonfinite_step_and_rolls_back(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE_DIRECTORY)
    importlib.import_module("track_training").main(["--out", str(tmp_path), "--steps", "4", "--save-steps", "1"])
    repository = ledger.open(tmp_path / "model")
    assert "Step 3: " in capsys.readouterr().out
    assert repository.record(repository.head.details["to"]).details["step"] == 2
    assert all(np.isfinite(repository.read(name)).all() for name in repository.tensors())
