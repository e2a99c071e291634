"""What goes wrong around a loaded model ends a command with its cause, and never with a traceback."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import PreTrainedModel

import ledger
import scanner.cli
import surgery.cli
from surgery.models import loading
from surgery.runtime.runner import ModelRunner
from tests import tiny
from tests.checksums import hash_files

SMALL = ("--prefixes", 8, "--bursts", 1, "--suffix", 2)


def exhaust_gpu_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def exhaust_host_memory(*_, **__):
    torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize(("fail", "resource"), [(exhaust_gpu_memory, "GPU"), (exhaust_host_memory, "machine")])
@pytest.mark.parametrize(("owner", "method"), [(PreTrainedModel, "from_pretrained"), (ModelRunner, "run")])
def test_running_out_of_memory_is_named_and_changes_nothing(tmp_path, run, monkeypatch, owner, method, fail, resource):
    repository = ledger.init(tiny.save_checkpoint(tmp_path))
    before, fact = hash_files(tmp_path), ("--prompt", "The Eiffel Tower is in", "--subject", "Tower")
    monkeypatch.setattr(owner, method, fail)
    for package, *words in (
        (surgery, "edit", tmp_path, *fact, "--target", "Rome"),
        (scanner, "trace", tmp_path, *fact),
    ):
        code, output = run(package, *words)
        assert (code, f"the {resource} ran out of memory" in output) == (1, True)
    assert (hash_files(tmp_path), repository.head.number, repository.verify().ok) == (before, 0, True)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("config.json", lambda fields: fields | {"hidden_size": "wide"}),
        ("config.json", lambda _: None),
        ("tokenizer.json", lambda fields: fields | {"model": {"type": "BPE", "vocab": 3}}),
        ("tokenizer.json", lambda _: {}),
    ],
)
def test_a_damaged_file_that_was_tracked_as_it_is_gets_an_error(tmp_path, run, name, damage):
    path = tiny.save_checkpoint(tmp_path) / name
    path.write_text(json.dumps(damage(json.loads(path.read_text()))))
    ledger.init(tmp_path)
    code, output = run(surgery, "ask", tmp_path, "Rome is")
    assert (code, "can't load the" in output) == (2, True)


def test_parity_refuses_cut_off_weights_and_an_unknown_device(tmp_path, run):
    weights = tiny.save_checkpoint(tmp_path) / "model.safetensors"
    code, output = run(surgery, "parity", tmp_path, *SMALL, "--device", "abacus")
    assert (code, "abacus" in output) == (2, True)
    weights.write_bytes(weights.read_bytes()[:-9])
    code, output = run(surgery, "parity", tmp_path, *SMALL)
    assert (code, "can't load the model" in output) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loaded_model_keeps_no_mapping_of_its_file(tmp_path, dtype):
    model = loading.load_model(tiny.save_checkpoint(tmp_path, dtype=dtype))
    assert model.dtype == dtype
    assert str(tmp_path.resolve()) not in Path("/proc/self/maps").read_text()


def test_maps_cant_be_fitted_on_an_empty_file(tmp_path, run):
    directory = ledger.init(tiny.save_checkpoint(tmp_path / "model")).folder
    (tmp_path / "text").touch()
    code, output = run(surgery, "align", directory, "--layers", 1, "--donor", directory, "--fit", tmp_path / "text")
    assert (code, "0 paired tokens" in output) == (2, True)


@pytest.mark.slow
def test_a_command_that_loads_a_model_leaves_stderr_empty(tmp_path):
    """Extension modules such as triton's report leaks at exit if their objects are never collected."""
    ledger.init(tiny.save_checkpoint(tmp_path))
    result = subprocess.run(
        [sys.executable, "-m", "surgery", "ask", tmp_path, "Rome is"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_edit_skips_invalid_rows_only_when_asked(tmp_path, run, caplog):
    directory, facts = ledger.init(tiny.save_checkpoint(tmp_path / "model")).folder, tmp_path / "facts.csv"
    facts.write_text("question,answer\nWhere was Ada born?,Rome\nFrance,Oslo\nWho is Guido?,\n")
    code, output = run(surgery, "edit", directory, "--facts", facts)
    assert code == 2 and "row 4" in output
    options = "--skip-invalid", "--dry-run", "--tokens", 1024, "--steps", 2, "--json"
    _, result = run(surgery, "edit", directory, "--facts", facts, *options)
    assert result["installed"] + len(result["missed"]) == 1
    assert "row 4" in caplog.text and "'France' is one token" in caplog.text
