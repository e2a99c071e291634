"""A model's lowest layers as a frozen encoder, with a fingerprint of everything that its states depend on."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ledger import Json, Ledger, Record, Refused, UsageError, compute_sha256, track_progress
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.errors import Unsupported
from surgery.evaluation.predictions import BATCH_TOKENS
from surgery.models.language_model import VersionedLanguageModel
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.devices import require_float32
from surgery.runtime.partial_forward import capture_activations
from surgery.runtime.sequences.batching import pad_rows, split_batches

# Config keys that a save by another tool may rewrite, and that no hidden state depends on.
_IGNORED = ("_name_or_path", "architectures", "dtype", "transformers_version", "use_cache", "tie_word_embeddings")


class _Identity(NamedTuple):
    state: str
    fingerprint: str
    weights: dict[str, str]


class Trunk:
    """A model's embeddings and layers 0 to `layer`, as an encoder. It follows the ledger's head, as the model does.

    Args:
        patient: A model from `surgery.open`.
        layer: The last layer to run, counted from 0.

    Raises:
        UsageError: `patient` is of another type, or has no such layer.
        UncommittedChanges: From any method or property, if the model has changes in memory.
    """

    def __init__(self, patient: VersionedLanguageModel, layer: int) -> None:
        if not isinstance(patient, VersionedLanguageModel):
            raise UsageError(f"expected a model from `surgery.open`, not {type(patient).__name__}")
        self.tracked_model, self.layer = patient, layer
        self._cached = _Identity("", "", {})
        self._get_adapter()

    def __repr__(self) -> str:
        return f"Trunk({self.tracked_model!r}, layer {self.layer})"

    @property
    def fingerprint(self) -> str:
        """A digest of the weights that feed the states, all of them and no others, and of the model's settings."""
        return self._get_identity().fingerprint

    @property
    def weights(self) -> dict[str, str]:
        """The digest of each of those weights, by stored name."""
        return dict(self._get_identity().weights)

    def states(self, rows: Sequence[Sequence[int]]) -> list[Tensor]:
        """For each row of token ids, the output of the last layer: float32 [tokens, hidden], on the CPU.

        Raises:
            UsageError: A row is empty, longer than the model's context, or has an id outside the vocabulary.
            Refused: A state isn't finite.
        """
        states = dict(self.iterate_states(rows))
        return [states[index] for index in range(len(rows))]

    def iterate_states(self, rows: Sequence[Sequence[int]]) -> Iterator[tuple[int, Tensor]]:
        """(index, states) for each row, longest first, with one batch in memory at a time."""
        self.tracked_model.require_committed(quick=True)
        adapter = self._get_adapter()
        require_float32(adapter.model.device)
        _validate_rows(rows, adapter)
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        sorted_rows = [rows[index] for index in order]
        with use_fast_kernels(adapter.model), track_progress("Encoding", len(rows), "text") as advance:
            for span in split_batches(sorted_rows, BATCH_TOKENS):
                batch, tokens = order[span], pad_rows(sorted_rows[span])[0]
                states = _run_layers(adapter, self.layer, tokens).cpu()
                if not states.isfinite().all():
                    raise Refused(f"layer {self.layer} gives states that aren't finite")
                yield from ((index, row[: len(rows[index])]) for index, row in zip(batch, states, strict=True))
                advance(len(batch))

    def _get_adapter(self) -> ArchitectureAdapter:
        adapter = self.tracked_model.adapter
        if type(self.layer) is not int or not 0 <= self.layer < len(adapter.layers):
            raise UsageError(f"there is no layer {self.layer!r}: this model has layers 0 to {len(adapter.layers) - 1}")
        return adapter

    def _get_identity(self) -> _Identity:
        record = self.tracked_model.require_committed(quick=True)
        if record.state != self._cached.state:
            adapter, state = self._get_adapter(), self.tracked_model.ledger.state(record)
            weights = _get_stored_digests(
                self.tracked_model.ledger, record, adapter, _trace_tensors(adapter, self.layer)
            )
            inputs = [self.layer, state.fingerprint(weights), _get_nondefault_config(adapter.model.config)]
            self._cached = _Identity(record.state, compute_sha256(json.dumps(inputs, sort_keys=True).encode()), weights)
        return self._cached


def _run_layers(adapter: ArchitectureAdapter, layer: int, tokens: Tensor) -> Tensor:
    block = adapter.blocks[layer]
    return capture_activations(adapter.model, tokens, outputs=[block])[1][block]


def _validate_rows(rows: Sequence[Sequence[int]], adapter: ArchitectureAdapter) -> None:
    limit, vocabulary = adapter.context_length, adapter.config.vocab_size
    for number, row in enumerate(rows, 1):
        if isinstance(row, str | int) or not len(row) or not 0 <= min(row) <= max(row) < vocabulary:
            raise UsageError(f"row {number} isn't a list of one or more token ids below {vocabulary:,}")
        if len(row) > limit:
            raise UsageError(f"row {number} has {len(row):,} tokens, and the model's context is {limit:,}")


def _trace_tensors(adapter: ArchitectureAdapter, layer: int) -> list[dict[str, Tensor]]:
    """Each tensor that a pass up to `layer` can read, under all of its names.

    Those are the tensors of the blocks, whichever experts a token picks, and of each module that runs before the pass
    ends: embeddings and their norms, and grafts.
    """
    model = adapter.model
    reached = {module for block in adapter.blocks[: layer + 1] for module in block.modules()}
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: reached.add(module)))
        _run_layers(adapter, layer, torch.zeros(1, 2, dtype=torch.long))
    used = {id(tensor) for module in reached for tensor in (*module.parameters(False), *module.buffers(False))}
    aliases: dict[int, dict[str, Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if id(value) in used:
            aliases.setdefault(id(value), {})[name] = value
    return list(aliases.values())


def _get_stored_digests(
    repository: Ledger, record: Record, adapter: ArchitectureAdapter, tensors: list[dict[str, Tensor]]
) -> dict[str, str]:
    """Digests of the stored tensors that `tensors` were loaded from. Experts are stored apart, and fused in memory."""
    prefix = f"{adapter.model.base_model_prefix}."
    stored = {tensor.name: tensor for tensor in repository.state(record).tensors()} | repository.tensors(record)
    digests: dict[str, str] = {}
    for aliases in tensors:
        names = {candidate for name in aliases for candidate in (name, name.removeprefix(prefix))} & stored.keys()
        if not names:
            meta_tensors = {name: torch.empty_like(value, device="meta") for name, value in aliases.items()}
            names = revert_weight_conversion(adapter.model, meta_tensors).keys() & stored.keys()
        if not names and any(isinstance(value, nn.Parameter) for value in aliases.values()):
            raise Unsupported(f"can't tell which stored tensors {adapter.architecture} loads {min(aliases)} from")
        digests |= {name: stored[name].sha256 for name in sorted(names)}
    return digests


def _get_nondefault_config(config: Any) -> Json:
    """What differs from the architecture's defaults, so that a setting new to transformers changes nothing."""
    values = json.loads(config.to_json_string(use_diff=False))
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return {name: value for name, value in values.items() if name not in _IGNORED and value != defaults.get(name)}
