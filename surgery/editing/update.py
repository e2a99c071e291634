"""The update that an edit builds up, and the rounded weights that it gives."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ledger import Array, LowRank, Refused
from surgery.editing.context import EditContext
from surgery.editing.optimization.factors import Factors


class PendingUpdate:
    """Factors of one rank in every layer, rounded by the ledger's own arithmetic.

    Attributes:
        quantised: By stored name, what the record will hold.
        matrices: By layer, the down-projections that the record will give, [hidden, width], in the stored dtype.
    """

    def __init__(self, context: EditContext) -> None:
        self._context = context
        self._stored: dict[int, dict[str, Array]] = {}
        self.factors: dict[int, Factors] = {}
        self.quantised: dict[str, LowRank] = {}
        self.matrices: dict[int, Tensor] = {}

    @property
    def rank(self) -> int:
        return max((values.shape[1] for values, _ in self.factors.values()), default=0)

    def add_factors(self, factors: Mapping[int, Factors]) -> None:
        """A layer that only one side has gets zeros for the other's rank."""
        if not self.factors:
            return self.set_factors(factors)
        joined = {}
        for layer in sorted(self.factors.keys() | factors.keys()):
            example = factors.get(layer) or self.factors[layer]
            sides = [
                side.get(layer) or _create_zeros(example, next(iter(side.values()))) for side in (self.factors, factors)
            ]
            joined[layer] = Factors(*map(torch.hstack, zip(*sides, strict=True)))
        return self.set_factors(joined)

    def scale_values(self, scale: float, first_column: int) -> None:
        scales = torch.ones(self.rank, device=self._context.exact.device)
        scales[first_column:] = scale
        self.set_factors(
            {layer: Factors(values * scales, readers) for layer, (values, readers) in self.factors.items()}
        )

    def set_factors(self, factors: Mapping[int, Factors]) -> None:
        self.factors = dict(factors)
        self.quantised = {}
        for layer, pair in self.factors.items():
            if not all(factor.isfinite().all() for factor in pair):
                raise Refused(f"the update to layer {layer} isn't finite, so nothing was changed: try a lower strength")
            down = self._context.get_down(layer)
            if layer not in self._stored:
                self._stored[layer] = {name: self._context.loaded.read_verified(name) for name in down.stored_names}
            stored, updates = self._stored[layer], down.quantise_update(*pair)
            updated = {name: update.apply(stored[name]) for name, update in updates.items()}
            self.quantised |= updates
            self.matrices[layer] = down.to_matrix(stored | updated, self._context.exact.device)


def _create_zeros(shape_of: Factors, rank_of: Factors) -> Factors:
    return Factors(*(factor.new_zeros(len(factor), rank_of.values.shape[1]) for factor in shape_of))
