"""How far a graft's gates open: the evidence that it contributed to a measurement."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ledger import Refused
from surgery.models.graft_storage import GRAFTS_PREFIX
from surgery.runtime.sequences.batching import split_windows


def opening(model: Any, windows: Tensor, names: Collection[str] | None = None) -> Tensor:
    """Measure how far the grafts' gates open.

    Args:
        model: The transformers model, such as `TrackedModel.model`.
        windows: Token ids [windows, length].
        names: The grafts to measure. By default all.

    Returns:
        Each window's mean |gate| over its tokens and the grafts' layers, [windows].

    Raises:
        Refused: There is no such graft, or one of its routers didn't run.
    """
    grafts: Mapping[str, Any] = getattr(model, GRAFTS_PREFIX, {})
    routers = [layer.router for key, graft in grafts.items() if key in (names or grafts) for layer in graft.values()]
    gates: list[Tensor] = []
    means = []
    with ExitStack() as hooks, torch.no_grad():
        for router in routers:
            hooks.enter_context(router.register_forward_hook(lambda _, __, gate: gates.append(gate.abs().mean((1, 2)))))
        for batch in split_windows(windows):
            gates.clear()
            model.get_decoder()(batch.to(model.device), use_cache=False)
            if not routers or len(gates) != len(routers):
                raise Refused("the graft didn't run in the model's forward pass")
            means.append(torch.stack([gate.cpu() for gate in gates]).mean(0))
    return torch.cat(means)
