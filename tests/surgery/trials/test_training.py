"""Training, schedules and the order of the data."""

import numpy as np
import pytest
import torch
from torch import nn

import ledger
from surgery import (
    AfterBackward,
    AfterStep,
    Arm,
    BeforeLoss,
    Gated,
    ScaleGradients,
    Schedule,
    SetLearningRate,
    SetLossScale,
    Specimen,
    Training,
    train,
    windows,
)
from tests import tiny
from tests.surgery.trials.builders import make_examples, make_training, make_trial


@pytest.mark.parametrize(("trainable", "is_updated"), [(None, False), ("*", True), ("0.weight", True)])
def test_batch_norm_statistics_update_only_if_trainable(tmp_path, trainable, is_updated):
    specimen = Specimen.create(tmp_path, nn.Sequential(nn.BatchNorm1d(4), Gated(nn.Linear(4, 4), 4)))
    nn.init.ones_(specimen.model[1].router.bias)
    specimen.commit("open the gate")
    record = train(specimen, Training(make_examples(1)["x"], 2, 8, trainable=trainable, loss=lambda m, x: m(x).sum()))
    assert (
        "0.running_mean" in {tensor.name for tensor in record.tensors}
    ) == is_updated and specimen.ledger.verify().ok


def test_unmatched_trainable_pattern_gives_no_verdict(specimen):
    with pytest.raises(ledger.UsageError, match="haed"):
        make_trial(training=make_training(trainable=["head.*", "haed.*"])).run(specimen)


@pytest.mark.parametrize("move", [SetLearningRate(0.1), ScaleGradients("*", 0), lambda: None])
def test_phase_rejects_a_move_of_another_type(move):
    with pytest.raises(TypeError, match=r"BeforeLoss.*SetLossScale"):
        BeforeLoss(0, move)


def test_each_move_takes_effect_and_a_shadow_schedule_trains_as_the_control(specimen):
    no_penalty = Schedule(BeforeLoss(0, SetLossScale("small", 0)))
    zero_gradients = Schedule(*(AfterBackward(step, ScaleGradients("*", 0)) for step in range(5)))
    zero_rate = Schedule(AfterBackward(0, ScaleGradients("*", 0)), AfterStep(0, SetLearningRate(0)))
    arms = (
        Arm.shadow("dry", no_penalty),
        Arm.apply("new", no_penalty),
        Arm.apply("a", zero_gradients),
        Arm.apply("b", zero_rate),
    )
    actual = make_trial(*arms, training=make_training()).run(specimen).to_json()["arms"]
    assert actual["dry"]["state"] == actual["control"]["state"] != actual["new"]["state"]
    assert actual["dry"]["intervention"]["state"] == actual["new"]["state"]
    assert actual["a"]["state"] == actual["b"]["state"] == specimen.record.state


def test_cursor_continues_the_order_across_epochs():
    config = Training(torch.arange(10), steps=8, batch=3)
    from_start, from_cursor = (torch.cat(list(config.iterate_batches(cursor, 0))).tolist() for cursor in (0, 12))
    assert from_start[12:] == from_cursor[:12] and sorted(from_start[:10]) == list(range(10)) != from_start[:10]


@pytest.mark.parametrize("separator", ["", " "])
def test_windows_of_a_long_text_never_overlap(separator):
    tokenizer, text = tiny.build_tokenizer(bos=True), separator.join(str(number) for number in range(10_000, 14_000))
    for limit in (None, 10):
        rows = windows(tokenizer, text, 24, limit)
        offsets = [text.index(tokenizer.decode(row[1:])) for row in rows]
        assert (rows[:, 0] == tokenizer.bos_token_id).all() and len(rows) == (limit or len(rows))
        assert min(np.diff(offsets)) >= 23 and offsets[-1] > 0.8 * len(text)
