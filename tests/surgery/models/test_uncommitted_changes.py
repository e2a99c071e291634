"""Weights that were changed in memory are kept until `commit` records them or `sync` discards them."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import ledger
import scanner
import surgery
from surgery import Arm, Metric, UncommittedChanges
from tests import tiny
from tests.checksums import hash_files

WINDOWS = torch.arange(2, 66).view(4, 16)
FACT = surgery.Fact("Ada Lovelace was born in", "Ada Lovelace", "Rome")
LOSS_CRITERION = ledger.Criterion("loss[control]", "<", 100)


def open_model(directory, model_type="llama", dtype=torch.float32):
    return surgery.open(ledger.init(tiny.save_checkpoint(directory, model_type, dtype)).folder)


def train_one_step(model, learning_rate=1e-2):
    optimiser = torch.optim.AdamW(model.train().requires_grad_(True).parameters(), learning_rate, weight_decay=0)
    model(WINDOWS, labels=WINDOWS).loss.backward()
    optimiser.step()
    return {name: value.clone() for name, value in model.state_dict().items()}


def has_weights(model, expected):
    return all(torch.equal(value.float(), expected[name].float()) for name, value in model.state_dict().items())


def test_trained_weights_are_what_save_pretrained_writes(tmp_path):
    tracked_model = open_model(tmp_path / "model")
    trained = train_one_step(tracked_model.model)
    tracked_model.ask("Paris is", 1)
    tracked_model.ledger.tag("note")
    tracked_model.model.save_pretrained(tmp_path / "saved")
    assert has_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), trained)
    assert tracked_model.model.training


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])  # Tied, transposed, and fused in memory.
def test_commit_stores_the_trained_weights_and_training_can_continue(tmp_path, model_type, dtype):
    tracked_model = open_model(tmp_path, model_type, dtype)
    model, original_files = tracked_model.model, hash_files(tmp_path)
    for number in (1, 2):
        expected = {name: value.to(dtype) for name, value in train_one_step(model).items()}
        assert tracked_model.commit("train").number == number
        assert tracked_model.model is model and has_weights(model, expected)
        assert has_weights(AutoModelForCausalLM.from_pretrained(tmp_path), expected)
    assert tracked_model.commit("nothing") is None
    tracked_model.rollback(0)
    assert hash_files(tmp_path) == original_files and tracked_model.ledger.verify().ok


def test_commit_refuses_to_round_most_of_a_change_away(tmp_path):
    tracked_model = open_model(tmp_path, dtype=torch.bfloat16)
    trained = train_one_step(tracked_model.model, 1e-6)
    with pytest.raises(ledger.Refused, match=r"dtype=torch\.float32"):
        tracked_model.commit("train")
    assert tracked_model.ledger.head.number == 0 and has_weights(tracked_model.model, trained)
    tracked_model.commit("train", dtype=torch.float32)
    assert has_weights(AutoModelForCausalLM.from_pretrained(tmp_path), trained)
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"
    assert tracked_model.ledger.verify().ok


def test_commit_rounds_when_asked_to(tmp_path):
    tracked_model = open_model(tmp_path, dtype=torch.bfloat16)
    trained = train_one_step(tracked_model.model, 1e-6)
    with pytest.raises(ledger.UsageError, match="float16"):
        tracked_model.commit("train", dtype=torch.float16)
    tracked_model.commit("train", dtype=torch.bfloat16)
    assert has_weights(tracked_model.model, {name: value.bfloat16() for name, value in trained.items()})


@pytest.mark.parametrize(
    ("change", "error"),
    [
        (lambda model: model.model.norm.weight.fill_(torch.nan), ledger.Refused),
        (lambda model: model.resize_token_embeddings(600, mean_resizing=False), surgery.Unsupported),
        (lambda model: model.add_module("extra", torch.nn.Linear(2, 2)), surgery.Unsupported),
    ],
)
def test_commit_refuses_what_it_cannot_store_and_keeps_it(tmp_path, change, error):
    tracked_model = open_model(tmp_path)
    model = tracked_model.model
    change(model)
    with pytest.raises(error):
        tracked_model.commit("change")
    assert tracked_model.model is model and tracked_model.find_changes() and tracked_model.ledger.head.number == 0


def test_sync_discards_changes(tmp_path):
    tracked_model = open_model(tmp_path)
    tracked_model.model.model.norm.weight.data.zero_()  # No version counter records this.
    assert tracked_model.sync().number == 0
    assert has_weights(tracked_model.model, tiny.build_model().state_dict())


def test_a_moved_head_does_not_overwrite_changes(tmp_path):
    tracked_model = open_model(tmp_path)
    tracked_model.model.model.layers[1].mlp.down_proj.weight.data.fill_(1)
    surgery.ablate(tmp_path, [(1, 3)])
    with pytest.raises(ledger.StaleHead):
        tracked_model.commit("change")
    assert tracked_model.model.model.layers[1].mlp.down_proj.weight.all()
    assert tracked_model.sync().number == 1
    assert not tracked_model.model.model.layers[1].mlp.down_proj.weight[:, 3].any()


def test_a_model_opened_at_a_revision_cannot_commit(tmp_path):
    open_model(tmp_path)
    tracked_model = surgery.open(tmp_path, rev=0)
    train_one_step(tracked_model.model)
    with pytest.raises(ledger.UsageError, match="revision 0"):
        tracked_model.commit("train")


def test_operations_on_a_revision_refuse_changes_and_keep_them(tmp_path):
    tracked_model = open_model(tmp_path)
    trained = train_one_step(tracked_model.model)
    for operation in (
        lambda model: model.edit(FACT),
        lambda model: model.retract(FACT),
        lambda model: model.facts(),
        lambda model: model.evaluate([FACT]),
        lambda model: model.rollback(),
        lambda model: scanner.census(model, WINDOWS),
        lambda model: surgery.train(model, surgery.Training(WINDOWS, trainable="*")),
        lambda model: surgery.Trunk(model, 1).states([[2, 3]]),
        surgery.Graft([1], width=8),
        surgery.Memory,
        scanner.scan,
    ):
        with pytest.raises(UncommittedChanges):
            operation(tracked_model)
    with pytest.raises(ledger.Mismatch):
        surgery.Trial("trial", [Arm.control(), Arm.apply("new", print)], [Metric.loss(WINDOWS)], [LOSS_CRITERION]).run(
            tracked_model
        )
    assert has_weights(tracked_model.model, trained) and tracked_model.ledger.head.number == 0


def test_measurements_after_training_do_not_use_dropout_or_change_the_mode(tmp_path):
    tracked_model = open_model(tmp_path, "gpt2")
    train_one_step(tracked_model.model)
    tracked_model.commit("train")
    reopened = surgery.open(tmp_path)
    assert tracked_model.ask(FACT.prompt) == reopened.ask(FACT.prompt)
    assert tracked_model.evaluate([FACT]) == reopened.evaluate([FACT])
    traces = [scanner.trace(model, FACT.prompt, FACT.subject, samples=1) for model in (tracked_model, reopened)]
    assert (traces[0].restored == traces[1].restored).all()
    assert all(module.training for module in tracked_model.model.modules())
    assert all(parameter.requires_grad for parameter in tracked_model.model.parameters())


def test_a_trial_records_what_an_arm_changes_in_memory(tmp_path):
    tracked_model = open_model(tmp_path)
    arms = [Arm.control(), Arm.apply("zero", lambda model: model.model.model.norm.weight.zero_())]
    result = surgery.Trial("trial", arms, [Metric.loss(WINDOWS)], [LOSS_CRITERION]).run(tracked_model)
    uniform_loss = torch.tensor(tracked_model.model.config.vocab_size).log()
    assert result.figures["loss[zero]"].value == pytest.approx(float(uniform_loss))
    assert has_weights(tracked_model.model, tiny.build_model().state_dict())
