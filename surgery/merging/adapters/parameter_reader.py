"""Reads one revision's stored tensors as the parameters that a loader makes of them."""

from collections.abc import Sequence

import numpy as np

import ledger
from ledger import Array, Donor, Ledger, Record, Tensor
from surgery.merging.adapters.layout import Layout, Placement


class ParameterReader:
    """The parameters of `layout` at `record`. `tensors` are that revision's, by stored name."""

    def __init__(self, repository: Ledger, record: Record, tensors: dict[str, Tensor], layout: Layout) -> None:
        self.tensors, self.layout = tensors, layout
        self._donor = Donor(repository.folder, record.number)

    def get_placements(self, name: str) -> Sequence[Placement]:
        """Where the parameter `name` is stored. A tied head that isn't stored is the embedding."""
        parameters, tie = self.layout.parameters, self.layout.tie
        return parameters[name].placements or (parameters[tie.embedding].placements if tie else ())

    def get_identity(self, name: str) -> list[object]:
        """Equal for two revisions exactly if the parameter is stored with the same values."""
        return [(self.tensors[placement.name].value, placement[1:]) for placement in self.get_placements(name)]

    def get_shape(self, name: str) -> tuple[int, ...]:
        """The parameter's shape according to its stored tensors."""
        placements = self.get_placements(name)
        shape = self.tensors[placements[-1].name].shape
        if (last_expert := placements[-1].expert) is not None:
            return last_expert + 1, placements[-1].first_row + shape[0], *shape[1:]
        return (*shape[:-2], shape[-1], shape[-2]) if placements[0].is_transposed else shape

    def read_parameter(self, name: str) -> Array:
        """The parameter's values in their stored dtype."""
        placements = self.get_placements(name)
        if placements[0].expert is None:
            return self._read_placement(placements[0])
        return np.stack([self.read_matrix(name, expert) for expert in range(self.get_shape(name)[0])])

    def read_matrix(self, name: str, expert: int | None) -> Array:
        """A matrix parameter, or one expert's matrix in a stack."""
        placements = self.get_placements(name)
        if placements[0].expert is None:
            return self._read_placement(placements[0], expert)
        return np.vstack([self._read_placement(placement) for placement in placements if placement.expert == expert])

    def _read_placement(self, placement: Placement, index: int | None = None) -> Array:
        source = self._donor.source(placement.name)
        content, shape = source.content, source.tensor.shape
        if index is not None:
            size = content.size // shape[0]
            content, shape = content.get_range(index * size, size), shape[1:]
        values = ledger.array_from_bytes(content.read_all(), source.tensor.dtype, shape)
        return values.swapaxes(-1, -2) if placement.is_transposed else values
