"""Severing a module changes nothing below its layer, so those layers' outputs are cached from the baseline run."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from scanner.instruments.sites import is_language_model
from surgery import Metric, Unsupported
from surgery.toolkit import Site, compute_window_losses, create_adapter

_MAX_CACHED_VALUES = 1 << 28  # 1 GiB of float32


class LayerCache:
    """Skips no layer unless every run is known to make the same calls, as runs of next-token loss do."""

    def __init__(self, model: Any, metric: Metric, sites: Sequence[Site]) -> None:
        self._blocks: list[Any] = []
        self._layer_by_site: dict[str, int] = {}
        self._inputs_by_layer: dict[int, list[Any]] = defaultdict(list)
        if not (is_language_model(model) and metric.measure is compute_window_losses):
            return
        try:
            adapter = create_adapter(model)
        except Unsupported:
            return
        # A hook on a layer, the user's or accelerate's, would receive the wrong input.
        has_hooks = any(b._forward_hooks or b._forward_pre_hooks or "forward" in vars(b) for b in adapter.blocks)
        if has_hooks or not adapter.has_independent_layers or not isinstance(metric.data, Tensor):
            return
        layer_by_site = {
            site.name: layer.index
            for site in sites
            for layer in adapter.layers[1:]
            if f"{site.name}.".startswith(f"{layer.path}.")
        }
        if len(set(layer_by_site.values())) * metric.data.numel() * adapter.hidden_size <= _MAX_CACHED_VALUES:
            self._blocks, self._layer_by_site = list(adapter.blocks), layer_by_site

    @contextmanager
    def record_outputs(self) -> Iterator[None]:
        """Fill the cache during the baseline run."""
        with ExitStack() as hooks:
            for layer in set(self._layer_by_site.values()):
                hooks.enter_context(self._blocks[layer - 1].register_forward_hook(partial(self._store_input, layer)))
            yield

    @contextmanager
    def skip_layers_below(self, site: Site) -> Iterator[None]:
        layer = self._layer_by_site.get(site.name, 0)
        for block in self._blocks[:layer]:
            block.forward = partial(_replay_output, iter(self._inputs_by_layer[layer]))
        try:
            yield
        finally:
            for block in self._blocks[:layer]:
                del block.forward

    def _store_input(self, layer: int, _previous_block: Any, _args: Any, output: Any) -> None:
        self._inputs_by_layer[layer].append(output)


def _replay_output(outputs: Iterator[Any], /, *_: Any, **__: Any) -> Any:
    return next(outputs)
