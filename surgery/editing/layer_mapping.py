"""Matrices by layer that are too large to hold together."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor


class LayerMapping(Mapping[int, Tensor]):
    """Calls `load` for each look-up, and keeps no result."""

    def __init__(self, layers: Iterable[int], load: Callable[[int], Tensor]) -> None:
        self._layers, self._load = tuple(layers), load

    def __getitem__(self, layer: int) -> Tensor:
        if layer not in self._layers:
            raise KeyError(layer)
        return self._load(layer)

    def __contains__(self, layer: object) -> bool:
        return layer in self._layers

    def __iter__(self) -> Iterator[int]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)
