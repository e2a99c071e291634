"""The CUDA path on a real GPU, held to what the CPU gives: `pytest -m cuda`."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import ledger
import scanner
import surgery
from surgery.models.loading import load_model
from surgery.runtime import budget, devices
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.editing import bad_edits
from tests.surgery.launcher import launch_with_torchrun
from tests.surgery.tracked_models import ADA, GUIDO, LENIENT_GATE, MARIE, QUICK_OPTIONS, open_trained_model, track_model

pytestmark = pytest.mark.cuda

WINDOWS = torch.arange(2, 66).view(4, 16)
# A random model repeats itself whatever is done to it.
RANDOM_MODEL_GATE = replace(LENIENT_GATE, max_loops=1, min_related=0, min_neighbours=0)


@pytest.mark.parametrize("model_type", tiny.MODEL_TYPES)
def test_bfloat16_weights_give_the_float32_logits_of_the_cpu(model_type, tmp_path):
    model = load_model(tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16), "cuda")
    assert {(parameter.dtype, parameter.device.type) for parameter in model.parameters()} == {(torch.bfloat16, "cuda")}
    expected = load_model(tmp_path)(WINDOWS).logits
    torch.testing.assert_close(model(WINDOWS.cuda()).logits.cpu(), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_type", [name for name in tiny.MODEL_TYPES if name != "mamba"])
def test_an_edit_made_on_the_gpu_comes_out_on_the_cpu(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("surgery.editing.context.MIN_LOW_PRECISION_SIZE", 0)  # Search in bfloat16.
    tracked_model, before = (
        track_model(tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16)),
        hash_files(tmp_path),
    )
    assert tracked_model.model.device.type == "cuda"
    tracked_model.edit(ADA, strength=6, steps=8, tokens=1024, gate=RANDOM_MODEL_GATE)
    assert surgery.open(tmp_path, device="cpu").ask(ADA.prompt, 1) == " Rome"
    tracked_model.rollback()
    assert hash_files(tmp_path) == before
    assert tracked_model.ledger.verify(deep=True).ok


@pytest.mark.parametrize("method", ["memit", "descent"])
def test_an_edit_holds_when_layers_are_recomputed(tmp_path, monkeypatch, method):
    monkeypatch.setattr("surgery.editing.context.MIN_LOW_PRECISION_SIZE", 0)
    monkeypatch.setattr(budget, "GPU_BYTES", 0)
    open_trained_model(tmp_path, torch.bfloat16).edit(
        ADA, method=method, strength=2, **QUICK_OPTIONS | {"gate": RANDOM_MODEL_GATE}
    )
    assert surgery.open(tmp_path, device="cpu").ask(ADA.prompt, 1) == " Rome"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("method", ["memit", "rome"])
def test_a_series_is_kept_and_retracted(tmp_path, method, dtype):
    tracked_model = open_trained_model(tmp_path, dtype)
    tracked_model.edit([ADA, MARIE], method=method, **QUICK_OPTIONS)
    tracked_model.edit(GUIDO, method=method, **QUICK_OPTIONS)
    tracked_model.retract(MARIE, method=method, **QUICK_OPTIONS)
    assert tracked_model.ask(MARIE.prompt).startswith(" Warsaw")
    result = surgery.open(tmp_path, device="cpu").facts()
    assert [(each.fact, each.holds) for each in result] == [(ADA, True), (GUIDO, True)]


def test_one_seed_gives_the_same_bytes(tmp_path):
    for name in "ab":
        open_trained_model(tmp_path / name).edit([ADA, MARIE, GUIDO], **QUICK_OPTIONS)
    assert hash_files(tmp_path / "a") == hash_files(tmp_path / "b")
    assert not torch.are_deterministic_algorithms_enabled()


def test_the_gate_measures_what_it_does_on_the_cpu(tmp_path):
    gpu, cpu = bad_edits.get_meter(open_trained_model(tmp_path), tokens=1024), surgery.open(tmp_path, device="cpu")
    matrices = bad_edits.plant_huge_weight(gpu, 1)
    actual = bad_edits.judge_matrices(gpu, matrices)
    reference = bad_edits.judge_matrices(bad_edits.get_meter(cpu, tokens=1024), {1: matrices[1].cpu()})
    assert not actual.passed
    assert actual.figures == pytest.approx(reference.figures, rel=1e-3)


def test_the_scanner_reads_what_it_does_on_the_cpu(tmp_path):
    def readings(tracked_model):
        return [
            scanner.scan(tracked_model).means,
            scanner.trace(tracked_model, ADA.prompt, ADA.subject).restored,
            [row.share for row in scanner.census(tracked_model, WINDOWS).rows],
            [row.cosine for row in scanner.turnover(tracked_model, WINDOWS).rows],
        ]

    result = readings(track_model(tiny.save_checkpoint(tmp_path)))
    for actual, reference in zip(result, readings(surgery.open(tmp_path, device="cpu")), strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-3, atol=1e-5)


def test_a_graft_trained_on_the_gpu_opens_as_far_on_the_cpu(tmp_path):
    host = track_model(tiny.save_checkpoint(tmp_path / "host"))
    surgery.Graft([1, 2], tiny.save_checkpoint(tmp_path / "donor", "gpt2"), text=tiny.TEXT * 3)(host)
    surgery.train(host, surgery.Training(WINDOWS, steps=2))
    opening = surgery.opening(host.model, WINDOWS)
    assert opening.min() > 0
    torch.testing.assert_close(opening, surgery.opening(surgery.open(tmp_path / "host", device="cpu").model, WINDOWS))


def test_memory_and_parity_hold(tmp_path):
    tracked_model = track_model(tiny.save_checkpoint(tmp_path / "model"))
    memory = surgery.Memory(tracked_model)
    memory.write({ADA.prompt: "London", MARIE.prompt: "Warsaw"})
    memory.snapshot(tmp_path / "notes")
    assert surgery.Memory.restore(tracked_model, tmp_path / "notes").recall(MARIE.prompt)[0].value == "Warsaw"
    assert surgery.check_parity(tracked_model, prefixes=[8], bursts=[2]).timings


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "auto"])
def test_the_command_takes_the_device(tmp_path, device):
    open_trained_model(tmp_path)
    command = [sys.executable, "-m", "surgery", "ask", tmp_path, ADA.prompt, "--device", device]
    assert "London" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_tf32_is_refused(tmp_path):
    tracked_model = track_model(tiny.save_checkpoint(tmp_path))
    torch.set_float32_matmul_precision("high")
    try:
        with pytest.raises(ledger.Refused, match="TF32"):
            tracked_model.edit(ADA, **QUICK_OPTIONS)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_each_rank_takes_its_own_gpu_and_none_is_offloaded(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert devices.resolve_device(None) == torch.device("cuda", 1 % torch.cuda.device_count())
    with pytest.raises(surgery.Unsupported):
        devices.resolve_device({"model": 0, "lm_head": "cpu"})


def test_two_ranks_install_a_fact(tmp_path):
    """They use NCCL if each has a GPU, and gloo if they share one."""
    open_trained_model(tmp_path, torch.bfloat16)
    fact = ("--prompt", ADA.prompt, "--subject", ADA.subject, "--target", ADA.target)
    limits = ("--max-drift", 1, "--max-growth", 5, "--max-attractor", 0.5)
    outcome = launch_with_torchrun("surgery", "edit", tmp_path, *fact, *limits, "--tokens", 1024, "--steps", 12)
    assert outcome.code == 0, outcome.out + outcome.err
    assert surgery.open(tmp_path, device="cpu").ask(ADA.prompt, 1) == " Rome"


def test_a_model_spread_over_two_gpus_is_edited_and_scanned(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    open_trained_model(tmp_path, torch.bfloat16)
    device_map = {f"model.layers.{layer}": layer % 2 for layer in range(4)}
    device_map |= {"model.embed_tokens": 1, "lm_head": 1, "model.rotary_emb": 1, "model.norm": 0}
    tracked_model = surgery.open(tmp_path, device=device_map)
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    assert tracked_model.ask(ADA.prompt, 1) == " Rome"
    expected = scanner.scan(tmp_path, device="cpu").means
    np.testing.assert_allclose(scanner.scan(tracked_model).means, expected, rtol=1e-3, atol=1e-5)
