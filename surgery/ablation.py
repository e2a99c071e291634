"""Silence neurons by zeroing their down-projection columns, as one record of the ledger."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

import ledger
from ledger import StrPath, UsageError, format_count
from surgery.data.neuron_lists import Neuron
from surgery.models.neurons import FfnId, StoredNeurons


def ablate(
    folder: StrPath, neurons: Iterable[tuple[int, ...] | Neuron], message: str | None = None
) -> ledger.Record | None:
    """Silence FFN neurons in a tracked model.

    Args:
        folder: The tracked directory.
        neurons: Each is (layer, neuron), or in a routed expert (layer, expert, neuron), or from `read_neurons`.
        message: The record's message, which is public.

    Returns:
        The new record, or None if all the neurons are silent already.

    Raises:
        SealError: A neuron doesn't have the identity that is listed for it.
        Unsupported: The model has no FFN.
        UsageError: `neurons` is empty, or names one that the model doesn't have.
    """
    repository = ledger.open(folder)
    stored = StoredNeurons(repository)
    by_ffn = group_by_ffn(stored, map(Neuron.from_location, neurons))
    _require_identities(stored, by_ffn)
    indices = {key: sorted({int(neuron.neuron) for neuron in by_ffn[key]}) for key in stored.widths if key in by_ffn}
    # One tensor may stack the down-projections of several experts.
    rows_by_tensor = defaultdict(list)
    for key, rows in indices.items():
        down = stored.layers[key.layer][key].down
        rows_by_tensor[down.name].append((down, rows))

    def has_nonzero_output(name: str) -> bool:
        values = repository.read(name, stored.record)
        return any(down.select(values)[rows].any() for down, rows in rows_by_tensor[name])

    if not any(map(has_nonzero_output, rows_by_tensor)):
        return None
    details = {"neurons": {_format_ffn(key): rows for key, rows in indices.items()}}
    message = message or f"silence {format_count(sum(map(len, indices.values())), 'neuron')}"
    with repository.change(message, kind="ablate", details=details, base=stored.record) as change:
        for name, selections in rows_by_tensor.items():
            values = np.require(change.read(name), requirements="W")
            for down, rows in selections:
                down.select(values)[rows] = 0
            change.write(name, values)
    return change.record


def group_by_ffn(stored: StoredNeurons, neurons: Iterable[Neuron]) -> dict[FfnId, list[Neuron]]:
    """Raises `UsageError` if `neurons` is empty, or names one that the model doesn't have."""
    by_ffn = defaultdict(list)
    for neuron in neurons:
        if neuron.layer not in range(len(stored.layers)):
            raise UsageError(f"there is no layer {neuron.layer}: this model has layers 0 to {len(stored.layers) - 1}")
        key = FfnId(int(neuron.layer), neuron.expert)
        if key not in stored.widths:
            raise UsageError(_describe_missing_ffn(stored, key))
        if neuron.neuron not in range(width := stored.widths[key]):
            owner = f"layer {key.layer}" if key.expert is None else f"expert {_format_ffn(key)}"
            raise UsageError(f"there is no neuron {neuron.neuron} in {owner}, which has 0 to {width - 1}")
        by_ffn[key].append(neuron)
    if not by_ffn:
        raise UsageError("no neurons were given")
    return by_ffn


def _format_ffn(key: FfnId) -> str:
    return str(key.layer) if key.expert is None else f"{key.layer}:{key.expert}"


def _describe_missing_ffn(stored: StoredNeurons, key: FfnId) -> str:
    expert_count = sum(other.expert is not None for other in stored.layers[key.layer])
    if not expert_count:
        return f"layer {key.layer} has no {'feed-forward network' if key.expert is None else 'routed experts'}"
    if key.expert is None:
        return f"layer {key.layer} has only routed experts: specify a neuron as LAYER:EXPERT:NEURON"
    return f"there is no expert {key.expert} in layer {key.layer}, which has 0 to {expert_count - 1}"


def _require_identities(stored: StoredNeurons, by_ffn: dict[FfnId, list[Neuron]]) -> None:
    layers = {key.layer for key, neurons in by_ffn.items() if any(neuron.identity for neuron in neurons)}
    for key, identities in stored.compute_identities(sorted(layers)):
        for neuron in by_ffn.get(key, ()):
            neuron.require_identity(identities)
