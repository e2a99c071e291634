"""Chooses the base of a new delta, so that a chain stays quick to decode and its deltas stay small. No I/O.

A delta normally builds on the revision before. When that would pass `MAX_CHAIN_COST`, it builds on an earlier one,
and spans the deltas in between. It also spans those that are no larger than itself, as a counter carries, so sizes fall
along a chain and long spans are rare.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

DENSE_COST = 17
"""The cost of a delta that codes every value."""
MAX_CHAIN_COST = DENSE_COST + 4
MAX_CHAIN_LENGTH = 6


class DeltaSize(NamedTuple):
    cost: float
    share: float
    """Its size, as a share of the size of the tensor stored whole."""


def compute_delta_cost(coded_share: float) -> int:
    return 1 + math.ceil((DENSE_COST - 1) * min(coded_share, 1))


def count_spanned_deltas(chain: Sequence[DeltaSize], step: DeltaSize) -> int | None:
    """How many of `chain`, newest first, the next `step` spans. None if the tensor is better stored whole."""
    count, cost, share = 0, step.cost, chain[0].share if chain else 0

    def is_too_long() -> bool:
        total_cost = cost + sum(delta.cost for delta in chain[count:])
        return total_cost > MAX_CHAIN_COST or len(chain) - count >= MAX_CHAIN_LENGTH

    while count < len(chain) and (is_too_long() or (count and chain[count].share <= 1.1 * share)):
        spanned = chain[count]
        # Each later revision would repeat a delta that saves little, or that dwarfs the steps.
        if spanned.share > 0.85 or spanned.share > max(0.3, 8 * step.share):
            return None
        # Independent steps add in quadrature.
        cost, share = min(DENSE_COST, math.hypot(cost, spanned.cost)), math.hypot(share, spanned.share)
        count += 1
    return count
