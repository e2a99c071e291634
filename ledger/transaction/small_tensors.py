"""Measures the small tensors of a wide change in bulk. What it leaves out takes the usual path."""

__lazy_modules__ = ["ledger.core.numerics.row_drift"]

import itertools
from collections import defaultdict
from collections.abc import Sequence

from ledger.core.dtypes import DTYPES
from ledger.core.numerics.drift import is_numeric
from ledger.core.numerics.row_drift import measure_row_drifts
from ledger.core.segments import Difference, Json, Location, Tensor
from ledger.storage.resolver import ContentResolver
from ledger.utils.content import SMALL_SIZE

_CHUNK_LENGTH = 2048


def measure_small_tensors(resolver: ContentResolver, differences: Sequence[Difference]) -> dict[Location, Json]:
    """The drifts of the small tensors that keep their dtype and shape."""
    groups: dict[object, list[tuple[Difference, Tensor, Tensor]]] = defaultdict(list)
    for difference in differences:
        old, new = difference.before, difference.after
        if isinstance(old, Tensor) and isinstance(new, Tensor) and 0 < new.size <= SMALL_SIZE:
            groups[old.dtype, old.shape, new.dtype, new.shape].append((difference, old, new))
    drifts: dict[Location, Json] = {}
    for chunk in (chunk for group in groups.values() for chunk in itertools.batched(group, _CHUNK_LENGTH)):
        first, old, new = chunk[0]
        if old.dtype == new.dtype and new.dtype in DTYPES and is_numeric(first):
            data = resolver.read_small([side for item in chunk for side in item[1:]])
            if readable := [item for item in chunk if item[1].sha256 in data and item[2].sha256 in data]:
                old_rows, new_rows = [data[i[1].sha256] for i in readable], [data[i[2].sha256] for i in readable]
                rows = measure_row_drifts(new.dtype, old_rows, new_rows)
                drifts |= {item[0].location: drift for item, drift in zip(readable, rows, strict=True) if drift}
    return drifts
