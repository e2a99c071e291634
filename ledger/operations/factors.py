"""The low-rank factors that the store holds between two revisions."""

from dataclasses import dataclass

import numpy as np

from ledger.core.numerics.arrays import Array
from ledger.core.numerics.lowrank import LowRank
from ledger.core.segments import Tensor
from ledger.storage.history import Revision
from ledger.transaction.session import Session


@dataclass(frozen=True)
class TensorFactors:
    """The updates that lead from a matrix's old values to its new ones. Their sum is `left @ right.T`.

    For a stack of matrices, `left` and `right` have a leading axis that indexes them.
    """

    updates: tuple[LowRank, ...]
    is_exact: bool
    """Whether `LowRank.apply` of each in turn is known to give the new bytes. It is false if one was a hint."""

    @property
    def left(self) -> Array:
        """float32, [rows, total rank]"""
        return np.concatenate([update.left * update.left_scale[..., None] for update in self.updates], -1)

    @property
    def right(self) -> Array:
        """float32, [columns, total rank]"""
        return np.concatenate([update.right * update.right_scale[..., None] for update in self.updates], -1)


def read_factors(session: Session, base: Revision, target: Revision) -> dict[str, TensorFactors]:
    history, resolver = session.history, session.resolver
    last = history.get_record(target)
    before = history.get_state(history.find_revision_before_change(last) if base is None else base)
    after = history.get_state(last.number)
    loaded, factors = resolver.get_loaded_tensors(after), {}
    for difference in before.differences(after):
        old, new = difference.before, difference.after
        if isinstance(old, Tensor) and isinstance(new, Tensor) and loaded.get(new.name) == new:
            steps, is_exact = resolver.store.find_updates(old, new)
            if steps and old.value[:2] == new.value[:2]:
                updates = tuple(LowRank.from_bytes(data, new.shape, rank) for rank, data in steps)
                factors[new.name] = TensorFactors(updates, is_exact)
    return factors
