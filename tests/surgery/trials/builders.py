"""A small torch model, with data, interventions and trials for it."""

import torch
from torch import nn

import ledger
from ledger import Criterion
from surgery import (
    Arm,
    Conditions,
    Gated,
    Metric,
    Training,
    Trial,
)


class Net(nn.Module):
    """Linear, until a block is appended."""

    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(), nn.Linear(4, 1)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)[:, 0]


def make_examples(seed, size=64):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "y": x[:, 0].abs() + x[:, 1]}


def compute_errors(model, data):
    return (model(data["x"]) - data["y"]) ** 2


def compute_loss_terms(model, batch):
    return {"fit": compute_errors(model, batch).mean(), "small": model.head.weight.square().sum()}


def add_block(specimen):
    specimen.model.blocks.append(Gated(nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4)), 4))


def shift_bias(specimen):
    specimen.model.head.bias.data += 1


def make_training(**options):
    return Training(
        make_examples(1, 256), **{"steps": 5, "batch": 32, "trainable": "*", "loss": compute_loss_terms} | options
    )


def make_trial(*arms, criterion=None, metric=None, **conditions):
    arms = [Arm.control(), *(arms or [Arm.apply("new", shift_bias)])]
    criteria = [criterion or Criterion("error[new-control].high", "<", 0)]
    return Trial(
        "t",
        arms,
        [metric or Metric("error", compute_errors, make_examples(2), "lower")],
        criteria,
        Conditions(**conditions),
    )


def read_attempts(specimen):
    return ledger.read_trials(specimen.ledger)["t"].attempts
