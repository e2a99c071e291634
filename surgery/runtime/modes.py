"""Temporary settings of a model or of the random generators, restored on exit."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from ledger import Mismatch


@contextmanager
def use_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Put every module in training or evaluation mode."""
    switched = [module for module in model.modules() if module.training != training]
    if switched:
        model.train(training)
    try:
        yield
    finally:
        for module in switched:
            module.training = not training


@contextmanager
def freeze_model(model: nn.Module) -> Iterator[None]:
    """Use evaluation mode and track no parameter's gradient, however the user has set the model up for training."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        with use_mode(model, training=False):
            yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


@contextmanager
def use_seed(seed: int, *, enforce: bool = True) -> Iterator[None]:
    """Seed the global generators. With `enforce`, raise `Mismatch` if the block seeds torch with another value."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            random.seed(seed)
            np.random.seed(seed)
            torch.manual_seed(seed)
            yield
            if enforce and torch.initial_seed() != seed:
                raise Mismatch("seed", f"torch was seeded with {torch.initial_seed()} in place of {seed}")
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
