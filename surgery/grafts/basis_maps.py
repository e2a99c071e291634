"""Linear maps between a host's basis and a donor's, fitted on activations at the same offsets in one text."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ledger import UsageError, track_progress
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.registry import create_adapter
from surgery.grafts.donor import DonorModel
from surgery.models.graft_storage import get_ffn_path
from surgery.models.loading import load_model, load_tokenizer
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.numerics.kernels import apply_linear
from surgery.runtime.partial_forward import capture_activations
from surgery.runtime.sequences.batching import pad_rows

_PASSAGE_CHARACTERS = 500
_PAIRS_PER_DIMENSION = 12
_BATCH_SIZE = 8
_RIDGE = 1e-2


class RidgeRegression:
    """Ridge regression with an intercept, from sums that are accumulated batch by batch."""

    def __init__(self) -> None:
        self._row_count = 0
        self._sums: list[Tensor] = []

    def add_batch(self, x: Tensor, y: Tensor) -> None:
        """`x` is [rows, in] and `y` is [rows, out]."""
        x_t, y_t = x.T.contiguous(), y.T.contiguous()
        sums = [total.double() for total in (x.sum(0), y.sum(0), apply_linear(x_t, x_t), apply_linear(x_t, y_t))]
        self._sums = [old + new for old, new in zip(self._sums, sums, strict=True)] if self._row_count else sums
        self._row_count += len(x)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weight [out, in] and the bias [out]."""
        x, y, xx, xy = (total / self._row_count for total in self._sums)
        xx, xy = xx - x.outer(x), xy - x.outer(y)
        # Each input is damped by its own variance, so a few massive dimensions don't set the ridge for the rest.
        ridge = _RIDGE * xx.diagonal() + 1e-6 * xx.diagonal().mean()
        weight = torch.linalg.solve(xx + ridge.diag(), xy).T
        return weight.float().contiguous().cpu(), (y - weight @ x).float().cpu()


class _EncodedBatch:
    """Passages as one model tokenizes them."""

    def __init__(self, adapter: ArchitectureAdapter, tokenizer: Any, passages: list[str]) -> None:
        encoded, limit = tokenizer(passages, return_offsets_mapping=True, verbose=False), adapter.context_length
        self._adapter = adapter
        self._tokens = pad_rows([row[:limit] for row in encoded["input_ids"]])[0].to(adapter.model.device)
        # Each token's (row, position), by (row, the character offset at which it ends).
        self.indices = {
            (row, end): (row, position)
            for row, offsets in enumerate(encoded["offset_mapping"])
            for position, (_, end) in enumerate(offsets[:limit])
            if position and end  # The first position is an attention sink, whose huge state would dominate the fit.
        }

    def capture_states(self, ends: Sequence[tuple[int, int]], layers: Collection[int]) -> dict[int, list[Tensor]]:
        """For each layer, the FFN's input and the block's output at the tokens with these `ends`: [ends, hidden]."""
        model, blocks = self._adapter.model, [self._adapter.blocks[layer] for layer in layers]
        ffns = [model.get_submodule(get_ffn_path(self._adapter, layer)) for layer in layers]
        inputs, outputs = capture_activations(model, self._tokens, inputs=ffns, outputs=blocks)
        indices = tuple(torch.tensor([self.indices[end] for end in ends]).T)
        return {
            layer: [states[indices].float().to(model.device) for states in (inputs[ffn], outputs[block])]
            for layer, ffn, block in zip(layers, ffns, blocks, strict=True)
        }


@torch.no_grad()
def fit_maps(
    host: ArchitectureAdapter, tokenizer: Any, donor_model: DonorModel, layer_pairs: Mapping[int, int], text: str
) -> dict[str, Tensor]:
    """Maps for each host layer and its donor layer, named like `7.body.read.weight`.

    `read` takes the input of the host's FFN to that of the donor's. `write` takes the donor's residual stream to the
    host's, and has no intercept because it is applied to a change of the stream.
    """
    donor_tokenizer = _load_donor_tokenizer(donor_model, host, tokenizer)
    donor = create_adapter(load_model(donor_model.files.folder, device=host.model.device))
    passages = [text[start : start + _PASSAGE_CHARACTERS] for start in range(0, len(text), _PASSAGE_CHARACTERS)]
    order = torch.randperm(len(passages), generator=torch.Generator().manual_seed(0))
    reads, writes = ({layer: RidgeRegression() for layer in layer_pairs} for _ in range(2))
    width, pair_count = max(host.hidden_size, donor.hidden_size), 0
    max_pairs = _PAIRS_PER_DIMENSION * width
    with use_fast_kernels(host.model), use_fast_kernels(donor.model), track_progress("Pairing", max_pairs) as advance:
        for rows in order.split(_BATCH_SIZE) if passages else ():
            texts = [passages[row] for row in rows]
            host_batch, donor_batch = (
                _EncodedBatch(host, tokenizer, texts),
                _EncodedBatch(donor, donor_tokenizer, texts),
            )
            # Two tokens are paired if they end at the same character: both models have then read the same text.
            if not (ends := sorted(host_batch.indices.keys() & donor_batch.indices.keys())):
                continue
            host_states = host_batch.capture_states(ends, layer_pairs.keys())
            donor_states = donor_batch.capture_states(ends, set(layer_pairs.values()))
            for layer, donor_layer in layer_pairs.items():
                (host_input, host_output), (donor_input, donor_output) = host_states[layer], donor_states[donor_layer]
                reads[layer].add_batch(host_input, donor_input)
                writes[layer].add_batch(donor_output, host_output)
            advance(len(ends))
            if (pair_count := pair_count + len(ends)) >= max_pairs:
                break
    if pair_count < 2 * width:
        raise UsageError(f"the text gives {pair_count:,} paired tokens, and the maps need {2 * width:,} or more")
    maps = {}
    for layer in layer_pairs:
        maps[f"{layer}.body.read.weight"], maps[f"{layer}.body.read.bias"] = reads[layer].solve()
        maps[f"{layer}.body.write.weight"] = writes[layer].solve()[0]
    return maps


def _load_donor_tokenizer(donor: DonorModel, host: ArchitectureAdapter, host_tokenizer: Any) -> Any:
    with suppress(UsageError):
        return load_tokenizer(donor.files.folder)
    if all(getattr(donor.adapter.config, key) == getattr(host.config, key) for key in ("model_type", "vocab_size")):
        return host_tokenizer
    raise UsageError(
        "the donor has no tokenizer, and its vocabulary isn't the host's, so maps can't be fitted on text. "
        "Graft it without `text`, with maps='random' if its width differs"
    )
