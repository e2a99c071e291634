"""The scan: run the probes, classify the neurons, hash their identities, and record the catalog."""

import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from ledger import Array, UsageError, track_progress
from scanner.models import ModelSource, resolve_model
from scanner.neurons.activations import compute_activations
from scanner.neurons.catalog import ATTACHMENT, KIND, Catalog
from scanner.neurons.probes import Probe, ProbeDesign, build_design, read_probes
from scanner.neurons.settings import Settings
from scanner.neurons.verdicts import Observation, classify_neurons
from surgery.toolkit import (
    SINGLE_PROCESS,
    ArchitectureAdapter,
    Device,
    ProcessGroup,
    StoredNeurons,
    TextEncoder,
    Tokens,
)


def scan(
    model: ModelSource,
    probes: Iterable[Probe] | str | os.PathLike[str] | None = None,
    *,
    device: Device = None,
    group: ProcessGroup = SINGLE_PROCESS,
    **options: Any,
) -> Catalog:
    """Catalog every FFN neuron, and record the catalog.

    Args:
        model: A tracked directory, or a model from `surgery.open`.
        probes: Prompts with two labels, or a file of them. By default the built-in factual and syntactic ones.
        device: Where to load a directory's model, as for `surgery.open`.
        group: The ranks that divide the work. The command sets it under torchrun.
        **options: The fields of `Settings`.

    Returns:
        The catalog, whose `record` is the new record's number on the root rank.

    Raises:
        UsageError: The probes don't have two labels with enough prompts, or `model` isn't at the head.
        surgery.UncommittedChanges: The weights were changed in memory.
        surgery.Unsupported: The model has no FFN.
    """
    settings = Settings(**options)
    probe_list = read_probes(probes) if probes is None or isinstance(probes, str | os.PathLike) else list(probes)
    design = build_design(probe_list, settings.seed)

    tracked_model = resolve_model(model, device=device, group=group)
    repository, base, adapter = tracked_model.ledger, tracked_model.require_committed(), tracked_model.adapter
    if base.state != repository.head.state:
        raise UsageError(f"a scan is recorded at the head, and this model is open at revision {base.number}")
    neurons = StoredNeurons(repository, base, adapter)
    encoder = TextEncoder(tracked_model.tokenizer, adapter.context_length)
    design = _sort_by_length(design, encoder)
    rows, answers = encode_probes(encoder, design.probes), encode_answers(encoder, design.probes)
    group.require_equal("revision, probes and settings", base.digest, design.probes, settings)
    predicted: list[int | None] = []

    def iterate_observations() -> Iterator[Observation]:
        targets = answers if settings.attribution and any(probe.answer for probe in design.probes) else None
        with track_progress("Reading prompts", len(rows), "prompt") as advance:
            for observation in compute_activations(adapter, neurons.widths, rows, targets):
                predicted.append(observation.next_token)
                advance(1)
                yield observation

    layers = [[ffn.width for ffn in ffns.values()] for ffns in neurons.layers]
    findings = classify_neurons(design, iterate_observations(), layers, settings, _find_ablated_neurons(adapter))
    group.wait_for_all("commit")
    identity = np.concatenate([identities for _, identities in neurons.compute_identities(range(len(layers)))])
    is_correct = [None if answer is None else answer == token for answer, token in zip(answers, predicted, strict=True)]
    class_statistics = _summarize_classes(design, rows, is_correct)
    widths = np.array([sum(layer) for layer in layers])
    ffns = np.array([(layer, -1 if expert is None else expert, n) for (layer, expert), n in neurons.widths.items()])
    catalog = Catalog(base.state, design.classes, settings, class_statistics, widths, ffns, identity, *findings)

    if not group.is_root:
        return catalog
    summary = catalog.summarize()
    message = f"{summary['labelled']:,} of {len(catalog):,} neurons labelled"
    with repository.change(message, kind=KIND, details=summary, base=base) as change:
        change.attach(ATTACHMENT, catalog.to_sealed_bytes())
        change.attach("probes", json.dumps([vars(probe) for probe in design.probes]).encode())
    return dataclasses.replace(catalog, record=change.record.number)


def encode_probes(encoder: TextEncoder, probes: Sequence[Probe]) -> list[Tokens]:
    rows = [encoder.prefix_tokens + tokens for tokens in encoder.encode_texts([probe.prompt for probe in probes])]
    for probe, row in zip(probes, rows, strict=True):
        if not len(encoder.prefix_tokens) < len(row) <= encoder.context_length:
            raise UsageError(
                f"the prompt {probe.prompt[:40]!r} has {len(row):,} tokens: the limit is {encoder.context_length:,}"
            )
    return rows


def encode_answers(encoder: TextEncoder, probes: Sequence[Probe]) -> list[int | None]:
    """The first token of each probe's answer."""
    return [encoder.encode_question(probe.prompt, probe.answer).answer[0] if probe.answer else None for probe in probes]


def _sort_by_length(design: ProbeDesign, encoder: TextEncoder) -> ProbeDesign:
    """Longest units first, so that a batch has little padding."""
    lengths = dict(zip(design.probes, map(len, encode_probes(encoder, design.probes)), strict=True))
    units = sorted(design.units, key=lambda unit: -max(lengths[probe] for probe in unit.probes))
    return dataclasses.replace(design, units=tuple(units))


def _find_ablated_neurons(adapter: ArchitectureAdapter) -> Array:
    """The neurons whose down columns are zero, as after `surgery ablate`."""
    matrices, masks = [], []
    for layer in adapter.layers:
        if layer.ffn:
            matrices.append(layer.ffn.down.matrix)
        if experts := layer.experts:
            matrices += [experts.get_values(experts.get_slices(expert).down) for expert in range(experts.count)]
    for matrix in matrices:
        # The first row rules out nearly every neuron, which avoids a pass over the weights.
        is_zero = matrix[0] == 0
        masks.append(is_zero.masked_scatter(is_zero, ~matrix[:, is_zero].any(0)).cpu())
    return torch.cat(masks).numpy()


def _summarize_classes(
    design: ProbeDesign, rows: Sequence[Tokens], is_correct: Sequence[bool | None]
) -> dict[str, dict[str, Any]]:
    """Each class's size, mean length and accuracy, from which a reader can spot a confounded contrast."""
    class_statistics = {}
    for class_index, label in enumerate(design.classes):
        indices = [index for index, probe in enumerate(design.probes) if probe.label == label]
        outcomes = [bool(is_correct[index]) for index in indices if is_correct[index] is not None]
        class_statistics[label] = {
            "prompts": len(indices),
            "units": sum(unit.class_index == class_index for unit in design.units),
            "mean_tokens": fmean(len(rows[index]) for index in indices),
            "answered": fmean(outcomes) if outcomes else None,
        }
    return class_statistics
