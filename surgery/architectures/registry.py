"""Choose the adapter for a model."""

from typing import Any

from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.dense import DenseAdapter

# Tried in order. `DenseAdapter` accepts any model, so it stays last.
ADAPTERS: list[type[ArchitectureAdapter]] = [DenseAdapter]


def create_adapter(model: Any) -> ArchitectureAdapter:
    """The first registered adapter that supports `model`. Raises `Unsupported` if it has no stack of layers."""
    return next(adapter_class for adapter_class in ADAPTERS if adapter_class.supports(model))(model)
