"""Which neurons changed, moved, vanished or appeared between two sets of weights."""

import os
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

import ledger
from ledger import Displayable
from surgery.toolkit import StoredNeurons

Location = tuple[int, ...]


@dataclass(frozen=True)
class Changes(Displayable):
    """The result of `diff`. A location is (layer, neuron), or in a routed expert (layer, expert, neuron)."""

    unchanged: int
    # The location holds a new identity.
    changed: list[Location]
    # The identity is at another location: (source, destination).
    moved: list[tuple[Location, Location]]
    # The identity no longer exists, and its location is removed or holds a neuron that moved.
    vanished: list[Location]
    # A new identity, at a location that is new or whose neuron moved.
    appeared: list[Location]

    def __str__(self) -> str:
        return "\n".join(_format_changes(self))


def diff(
    folder: str | os.PathLike[str],
    before: ledger.Revision = None,
    after: ledger.Revision = None,
    other: str | os.PathLike[str] | None = None,
) -> Changes:
    """Compare the neuron identities of two revisions, without loading a model.

    Args:
        folder: The tracked directory.
        before: By default the last revision before `after` with a different state, or with `other` the head.
        after: By default the head.
        other: Another tracked directory, of which `after` is then a revision.

    Returns:
        The number of unchanged neurons, and the locations of the others.

    Raises:
        UsageError: A directory isn't tracked, a revision is unknown, or the model has no FFN.
    """
    repository = ledger.open(folder)
    new = StoredNeurons(repository if other is None else ledger.open(other), after)
    if before is None and other is None:
        earlier = (record for record in reversed(repository.log()) if record.number < new.record.number)
        before = next((record for record in earlier if record.state != new.record.state), new.record)
    old = StoredNeurons(repository, before)
    common_layers = range(min(len(old.layers), len(new.layers)))
    equal_layers = {layer for layer in common_layers if old.get_digests(layer) == new.get_digests(layer)}
    removed, added = _compute_identities(old, equal_layers), _compute_identities(new, equal_layers)
    for location in [location for location, identity in removed.items() if added.get(location) == identity]:
        del removed[location], added[location]
    unchanged = sum(old.widths.values()) - len(removed)

    # Identical neurons, such as pruned ones, are paired in order.
    destinations: dict[bytes, deque[Location]] = defaultdict(deque)
    for location, identity in added.items():
        destinations[identity].append(location)
    moved = [
        (location, destinations[identity].popleft())
        for location, identity in removed.items()
        if destinations.get(identity)
    ]
    for source, destination in moved:
        del removed[source], added[destination]
    changed = removed.keys() & added.keys()
    return Changes(unchanged, sorted(changed), moved, sorted(removed.keys() - changed), sorted(added.keys() - changed))


def _compute_identities(neurons: StoredNeurons, skipped_layers: set[int]) -> dict[Location, bytes]:
    layers = [layer for layer in range(len(neurons.layers)) if layer not in skipped_layers]
    return {
        ((layer, index) if expert is None else (layer, expert, index)): identity.tobytes()
        for (layer, expert), identities in neurons.compute_identities(layers)
        for index, identity in enumerate(identities)
    }


def _format_changes(changes: Changes) -> Iterator[str]:
    def format_location(location: Location) -> str:
        return ":".join(map(str, location))

    entries_by_kind = {
        kind: [(location[0], format_location(location)) for location in getattr(changes, kind)]
        for kind in ("changed", "vanished", "appeared")
    } | {"moved": [(pair[0][0], "->".join(map(format_location, pair))) for pair in changes.moved]}
    counts = (f"{len(entries):,} {kind}" for kind, entries in entries_by_kind.items())
    yield ", ".join([f"{changes.unchanged:,} unchanged", *counts])
    for kind, entries in entries_by_kind.items():
        for _, pairs in groupby(entries, key=lambda pair: pair[0]):
            names = [name for _, name in pairs]
            suffix = f" and {len(names) - 8:,} more (--json lists all)" if len(names) > 8 else ""
            yield f"{kind} {' '.join(names[:8])}{suffix}"
