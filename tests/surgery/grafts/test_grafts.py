"""Grafts, and trials on language models."""

import json
import runpy
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

import ledger
import scanner
import surgery
from surgery import Arm, Graft, Metric, Training, Trial
from surgery.evaluation.predictions import predict_next_tokens
from surgery.grafts.basis_maps import RidgeRegression
from surgery.runtime.runner import ModelRunner
from tests import tiny

TOKENS = torch.randint(2, 300, (24, 12), generator=torch.Generator().manual_seed(0))
TEXT = tiny.TEXT * 8


@pytest.fixture(scope="module")
def donors(tmp_path_factory):
    root = tmp_path_factory.mktemp("donors")
    tiny.save_checkpoint(root / "llama")
    tiny.save_checkpoint(
        root / "narrow", "gpt2", hidden_size=32, num_hidden_layers=2, tokenizer=tiny.build_tokenizer(bos=True)
    )
    return root


@pytest.fixture
def tracked_model(tmp_path, donors):
    repository = ledger.init(tmp_path / "host", donors / "llama")
    yield surgery.open(repository.folder)
    assert repository.verify().ok


def compute_logits(model):
    return model(TOKENS[:2]).logits


def remove_tokenizer(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()
    return directory


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "gemma2", "phi3"])
def test_attaching_changes_no_logit_and_certifies_without_the_donors_tokenizer(tracked_model, tmp_path, kind):
    donor = remove_tokenizer(tiny.save_checkpoint(tmp_path / "donor", kind, torch.bfloat16, seed=1))
    before = compute_logits(tracked_model.model)
    record = Graft([1, 2], donor)(tracked_model)
    assert torch.equal(compute_logits(tracked_model.model).view(torch.int32), before.view(torch.int32))
    assert {".router." in tensor.name for tensor in record.tensors} == {True, False}
    assert all((tensor.certificate is None) == (".router." in tensor.name) for tensor in record.tensors)
    assert tracked_model.ledger.verify(deep=True, donors=[donor]).ok


def test_training_changes_only_routers_and_survives_reopening_until_rollback(tracked_model, donors):
    directory, before = tracked_model.ledger.folder, compute_logits(tracked_model.model)
    Graft([1, 2], donors / "narrow", text=TEXT)(tracked_model)
    record = surgery.train(tracked_model, Training(TOKENS, steps=3))
    assert len(record.tensors) == 4 and all(".router." in tensor.name and tensor.drift for tensor in record.tensors)
    trained = compute_logits(tracked_model.model)
    assert not torch.equal(trained, before) and surgery.opening(tracked_model.model, TOKENS).min() > 0
    assert torch.equal(compute_logits(surgery.open(directory).model), trained)
    assert torch.allclose(compute_logits(AutoModelForCausalLM.from_pretrained(directory)), before, atol=1e-5)
    assert sum(row.module.startswith("grafts.") for row in scanner.census(tracked_model, TOKENS).rows) == 2
    assert scanner.census(tracked_model, TOKENS, "model.layers.1.mlp.down_proj").rows[0].stream == "model.layers.1"
    tracked_model.rollback(0)
    assert (
        torch.equal(compute_logits(tracked_model.model), before)
        and not (directory / "grafts/graft.safetensors").exists()
    )
    assert torch.equal(compute_logits(surgery.open(directory, record.number).model), trained)


def test_editor_runs_the_graft(tracked_model):
    Graft([1], width=8)(tracked_model)
    surgery.train(tracked_model, Training(TOKENS, 5, learning_rate=0.2))
    gate = surgery.Gate(0, 0, 0, 100, 1, 1, 1, max_growth=100)
    fact = surgery.Fact("The capital of France is", "France", "Rome")
    result = tracked_model.edit(fact, gate=gate, tokens=1024, layers=[1, 2], strength=2)
    assert bool(result.installed) == tracked_model.ask(fact.prompt, 1).endswith("Rome")
    assert torch.equal(
        compute_logits(tracked_model.model), compute_logits(surgery.open(tracked_model.ledger.folder).model)
    )
    runner = ModelRunner(tracked_model.adapter, torch.float32)
    assert (
        predict_next_tokens(runner, list(map(tuple, TOKENS.tolist())))
        == tracked_model.model(TOKENS).logits[:, -1].argmax(-1).tolist()
    )


def test_new_network_trains_only_matching_parameters(tracked_model):
    Graft([0], width=8, name="extra")(tracked_model)
    record = surgery.train(tracked_model, Training(TOKENS, 2, trainable=["grafts.*.router.bias", "grafts.*.down.*"]))
    assert {tensor.name for tensor in record.tensors} == {
        "grafts.extra.0.router.bias",
        "grafts.extra.0.body.down.weight",
    }


def test_noise_has_each_tensors_norm_and_the_same_maps(tracked_model, donors):
    real, noise = (
        Graft([1], donors / "narrow", text=TEXT, noise=flag).build_tensors(tracked_model) for flag in (False, True)
    )
    for name, value in real.items():
        assert noise[name].norm().item() == pytest.approx(value.norm().item(), rel=1e-5)
        assert torch.equal(noise[name], value) == (".read." in name or ".write." in name or not value.any())


def test_batched_regression_recovers_a_linear_map():
    x, weight, regression = torch.randn(4000, 6) + 3, torch.randn(4, 6), RidgeRegression()
    for batch in x.split(700):
        regression.add_batch(batch, batch @ weight.T + 2)
    fitted_weight, bias = regression.solve()
    assert torch.allclose(fitted_weight, weight, atol=0.05) and torch.allclose(
        x @ fitted_weight.T + bias, x @ weight.T + 2, atol=0.3
    )


def test_alignment_detects_a_permuted_basis_and_fitted_maps_invert_it(tracked_model, donors, tmp_path):
    model, order = tiny.build_model(), torch.randperm(64, generator=torch.Generator().manual_seed(0))
    for name, value in model.named_parameters():
        value.copy_(value[order] if value.ndim == 1 or "o_proj" in name or "down_proj" in name else value[:, order])
    model.save_pretrained(tmp_path / "permuted")  # It has no tokenizer, and reads the host's tokens.
    assert surgery.alignment(tracked_model, Graft([2], donors / "llama")).alignment == pytest.approx(1, abs=1e-4)
    permuted = surgery.alignment(tracked_model, Graft([2], tmp_path / "permuted"))
    assert [permuted.alignment, permuted.chance] == pytest.approx([(8 / 64) ** 0.5] * 2, abs=0.08)
    mapped = surgery.alignment(tracked_model, Graft([2], tmp_path / "permuted", text=TEXT))
    assert mapped.alignment > 0.99 and mapped.chance < 0.45


def test_alignment_refuses_a_zeroed_network(tracked_model, donors):
    with tracked_model.ledger.change("remove") as change:
        change.write("model.layers.2.mlp.down_proj.weight", torch.zeros(64, 192))
    with pytest.raises(ledger.Refused, match="8 output directions"):
        surgery.alignment(tracked_model, Graft([2], donors / "llama"))


def test_random_maps_need_no_donor_tokenizer(tracked_model, donors, tmp_path):
    donor = remove_tokenizer(shutil.copytree(donors / "narrow", tmp_path / "donor"))
    with pytest.raises(ledger.UsageError, match="tokenizer"):
        Graft([1], donor, text=TEXT)(tracked_model)
    assert any(".write." in tensor.name for tensor in Graft([1], donor, maps="random")(tracked_model).tensors)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [4]}, "layer 4"),
        ({"donor_layers": [2]}, "donor.*layer 2"),
        ({}, "32.*64"),
        ({"text": "Too short."}, "paired tokens"),
        ({"name": "../x"}, r"\.\./x"),
    ],
)
def test_incompatible_graft_is_refused(tracked_model, donors, options, message):
    with pytest.raises(ledger.UsageError, match=message):
        Graft(**{"layers": [1], "donor": donors / "narrow"} | options)(tracked_model)
    assert tracked_model.ledger.head.number == 0


def test_graft_that_changes_the_logits_is_refused(tracked_model, monkeypatch):
    tensors = Graft([1], width=8).build_tensors(tracked_model)
    monkeypatch.setattr(
        Graft, "build_tensors", lambda *_: tensors | {"1.body.down.weight": torch.full((64, 8), torch.inf)}
    )
    with pytest.raises(ledger.Refused, match="logits"):
        Graft([1], width=8)(tracked_model)


def test_graft_trial_needs_a_noise_arm_and_unseen_windows(tracked_model, donors):
    arms = [Arm.control(), Arm.apply("real", Graft([1], donors / "llama"))]
    with pytest.raises(ledger.UsageError, match="noise"):
        Trial("t", arms, [Metric.loss(TOKENS)], [ledger.Criterion("loss[real]", "<", 9)]).run(tracked_model)
    with pytest.raises(ledger.UsageError, match="held-out"):
        surgery.graft_trial("t", Graft([1], donors / "llama"), Training(TOKENS), TOKENS[:4])
    assert tracked_model.ledger.head.number == 0


def test_hook_left_by_an_arm_aborts_the_attempt(tracked_model):
    def add_hook(fork):
        fork.model.lm_head.register_forward_hook(lambda *_: None)
        Graft([0], width=2)(fork)

    arms = [Arm.apply("hook", add_hook), Arm.control()]
    with pytest.raises(ledger.Mismatch, match="hooks"):
        Trial("t", arms, [Metric.loss(TOKENS)], [ledger.Criterion("loss[hook]", "<", 9)]).run(tracked_model)
    assert not tracked_model.model.lm_head._forward_hooks


def test_graft_trial_that_could_only_abort_is_not_signed(tracked_model, donors):
    trial = surgery.graft_trial("t", Graft([1], donors / "llama"), Training(TOKENS[4:]), TOKENS[:4])
    with pytest.raises(ledger.UsageError, match="revision 0"):
        trial.run(surgery.open(tracked_model.ledger.folder, 0))
    with pytest.raises(ledger.UsageError, match="name"):  # It would replace the built-in metric.
        replace(trial, metrics=[*trial.metrics, Metric.loss(TOKENS, "opening")]).run(tracked_model)
    Graft([2], width=2)(tracked_model)
    with pytest.raises(ledger.UsageError, match="named graft"):
        trial.run(tracked_model)
    assert not ledger.read_trials(tracked_model.ledger)


def test_note_in_the_donors_ledger_does_not_change_the_declaration(tracked_model):
    def declare():
        graft = Graft([1], tracked_model.ledger.folder, donor_layers=[2])
        return surgery.graft_trial("t", graft, Training(TOKENS[4:]), TOKENS[:4]).declare(tracked_model).record

    assert declare() == declare()


def test_example_does_not_replace_an_empty_file_with_default_text(tmp_path):
    (tmp_path / "empty.txt").touch()
    texts = runpy.run_path("examples/ffn_graft.py")["read_texts"]
    assert texts(SimpleNamespace(train=tmp_path / "empty.txt", held_out=None)) == ("", "")


@pytest.mark.slow
def test_example_runs_and_its_positive_control_beats_noise(tmp_path, donors, monkeypatch):
    model, tokenizer = tiny.build_model(), tiny.build_tokenizer()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        (tmp_path / "text.txt").write_text(" ".join(tiny.TEXT.split(". ")[i] + "." for i in torch.randint(8, (400,))))
    windows = surgery.windows(tokenizer, (tmp_path / "text.txt").read_text(), 48)
    surgery.train(surgery.Specimen.create(tmp_path / "trained", model), Training(windows, 30, 2, 3e-3, trainable="*"))
    model.save_pretrained(tmp_path / "host")
    tokenizer.save_pretrained(tmp_path / "host")
    paths = {
        "out": tmp_path / "out",
        "host": tmp_path / "host",
        "donor": donors / "narrow",
        "train": tmp_path / "text.txt",
    }
    options = [f"--{name}={path}" for name, path in paths.items()]
    monkeypatch.setattr(sys, "argv", ["ffn_graft.py", *options, "--steps=8", "--windows=8", "--length=48"])
    runpy.run_path("examples/ffn_graft.py", run_name="__main__")
    control = json.loads((tmp_path / "out/positive-control/result.json").read_text())
    assert control["passed"] and control["figures"]["loss[real-noise]"]["high"] < 0
    assert control["figures"]["opening[real]"]["value"] > control["figures"]["opening[noise]"]["value"]
    assert set(json.loads((tmp_path / "out/summary.json").read_text())["donor"]["perplexity"]) == {
        "none",
        "noise",
        "real",
    }
    assert ledger.verify(tmp_path / "out/host").ok
