"""Which revisions are pruned, and which bytes only they need. No I/O."""

from collections.abc import Collection, Iterable
from itertools import accumulate

from ledger.core.records import Record
from ledger.core.segments import Location, split_moves
from ledger.errors import IntegrityError


def get_prune_targets(record: Record) -> list[int]:
    """The revisions that `record` prunes: none, unless it is a prune record."""
    if not record.is_prune:
        return []
    numbers = record.details.get("revisions")
    if not isinstance(numbers, list) or not all(type(n) is int and 0 <= n < record.number for n in numbers):
        raise IntegrityError(f"record {record.number} is a prune whose details.revisions aren't earlier revisions")
    return numbers


def find_pruned_revisions(records: Iterable[Record]) -> dict[int, int]:
    """Each revision that `records` prune, with the number of the record that prunes it."""
    return {number: record.number for record in records for number in get_prune_targets(record)}


def find_pruned_digests(records: Iterable[Record], pruned: Collection[int]) -> set[str]:
    """The digests that only the `pruned` revisions hold. `records` is a whole chain, oldest first."""
    if not pruned:
        return set()
    limit = max(pruned) + 1
    # pruned_counts[n] is the number of pruned revisions below n.
    pruned_counts = [0, *accumulate(number in pruned for number in range(limit))]
    live: dict[Location, tuple[int, str]] = {}
    dropped, retained = set[str](), set[str]()
    for record in records:
        retained.update(record.attachments.values())
        for part in split_moves(record.changes):
            if part.location in live:
                start, digest = live.pop(part.location)
                stop = record.number
                is_pruned = stop <= limit and pruned_counts[stop] - pruned_counts[start] == stop - start
                (dropped if is_pruned else retained).add(digest)
            if part.after:
                live[part.location] = record.number, part.after.sha256
    return dropped - retained - {digest for _, digest in live.values()}
