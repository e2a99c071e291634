"""Each neuron's activation magnitude at a prompt's last token, and its attribution to the answer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from scanner.neurons.verdicts import Observation
from surgery.toolkit import (
    ArchitectureAdapter,
    FfnId,
    Route,
    freeze_model,
    pad_rows,
    require_float32,
    split_batches,
    use_fast_kernels,
)

# These bound the memory of a scan. `BATCH_BYTES` covers a batch's results and the tensors that autograd saves.
BATCH_TOKENS, BATCH_PROMPTS, BATCH_BYTES = 2400, 128, 450_000_000

TokenRows = Sequence[Sequence[int]]


def compute_activations(
    adapter: ArchitectureAdapter,
    widths: dict[FfnId, int],
    rows: TokenRows,
    targets: Sequence[int | None] | None = None,
) -> Iterator[Observation]:
    """Yield an observation for each of the token `rows`, in order. Pass the longest rows first.

    With `targets`, a backward pass gives attributions: activation times the gradient of the target's log-probability,
    summed over the row's positions. To first order, silencing the neuron lowers that log-probability by this much.
    A row whose target is None has no attributions.
    """
    require_float32(adapter.model.device)
    # What autograd saves depends on the architecture, so each batch is sized by the previous one.
    start, max_rows = 0, BATCH_PROMPTS if targets is None else 1
    while start < len(rows):
        end = start + next(split_batches(rows[start : start + max_rows], BATCH_TOKENS)).stop
        recorder = _BatchRecorder(adapter, widths, rows[start:end], None if targets is None else targets[start:end])
        yield from recorder.run()
        start, max_rows = end, min(BATCH_PROMPTS, max(1, BATCH_BYTES * (end - start) // recorder.byte_count))
        del recorder


class _BatchRecorder:
    """One pass of the model's own code over right-padded rows."""

    def __init__(
        self,
        adapter: ArchitectureAdapter,
        widths: dict[FfnId, int],
        rows: TokenRows,
        targets: Sequence[int | None] | None,
    ) -> None:
        self._adapter, self._targets, device = adapter, targets, adapter.model.device
        self._tokens = pad_rows(rows)[0].to(device)
        self._last_positions = torch.tensor([len(row) - 1 for row in rows], device=device)
        ends = np.cumsum(list(widths.values())).tolist()
        self._columns = {ffn: (i, slice(ends[i] - width, ends[i])) for i, (ffn, width) in enumerate(widths.items())}
        self._magnitudes = torch.zeros(len(rows), ends[-1], device=device)
        self._attributions = None if targets is None else torch.zeros_like(self._magnitudes)
        self._is_routed = torch.zeros(len(rows), len(widths), dtype=torch.bool, device=device)
        self._saved_sizes: dict[int, int] = {}

    @property
    def byte_count(self) -> int:
        return 2 * self._magnitudes.nbytes + sum(self._saved_sizes.values())

    def run(self) -> Iterator[Observation]:
        model = self._adapter.model
        # The weights are frozen, so this zero, added to the embeddings, is what makes autograd record the pass.
        root = torch.zeros((), requires_grad=self._targets is not None)
        with torch.enable_grad(), freeze_model(model), use_fast_kernels(model):
            with self._register_hooks(root), torch.autograd.graph.saved_tensors_hooks(self._count_saved, lambda x: x):
                logits = model(self._tokens, use_cache=False).logits[:, -1]
            if self._targets is not None:
                targets = torch.tensor([-1 if target is None else target for target in self._targets])
                loss = functional.cross_entropy(logits, targets.to(logits.device), ignore_index=-1, reduction="sum")
                (-loss).backward()
        magnitudes, is_routed = self._magnitudes.cpu().numpy(), self._is_routed.cpu().numpy()
        for row, next_token in enumerate(logits.argmax(-1).tolist()):
            attributions = None
            if self._attributions is not None and self._targets and self._targets[row] is not None:
                attributions = self._attributions[row].cpu().numpy()
            yield Observation(magnitudes[row], is_routed[row], attributions, next_token)

    @contextmanager
    def _register_hooks(self, root: Tensor) -> Iterator[None]:
        adapter = self._adapter
        with ExitStack() as hooks:
            embeddings, head = adapter.model.get_input_embeddings(), adapter.model.get_output_embeddings()
            hooks.enter_context(embeddings.register_forward_hook(lambda _module, _args, output: output + root))
            hooks.enter_context(head.register_forward_pre_hook(self._select_last_positions))
            for layer in adapter.layers:
                if layer.ffn:
                    down = adapter.get_ffn(layer.index).down.module
                    hooks.enter_context(down.register_forward_pre_hook(partial(self._record_dense, layer.index)))
                if layer.experts:
                    experts = adapter.get_experts(layer.index)
                    hooks.enter_context(experts.register_keys_hook(partial(self._record_expert, layer.index)))
            yield

    def _select_last_positions(self, _head: Any, args: tuple[Tensor, ...]) -> Tensor:
        return args[0].take_along_dim(self._last_positions[:, None, None].to(args[0].device), dim=1)

    def _count_saved(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            self._saved_sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def _record_dense(self, layer: int, _down: Any, args: tuple[Tensor, ...]) -> None:
        self._record_keys(FfnId(layer), torch.arange(self._tokens.numel()), args[0])

    def _record_expert(self, layer: int, route: Route, keys: Tensor) -> None:
        self._record_keys(FfnId(layer, route.expert), route.token_indices, keys)

    def _record_keys(self, ffn: FfnId, token_indices: Tensor, keys: Tensor) -> None:
        """`keys` has a row for each of `token_indices`, which index the flattened batch."""
        (ffn_index, columns), device, length = self._columns[ffn], self._tokens.device, self._tokens.shape[1]
        token_indices, values = token_indices.to(device), keys.detach().flatten(0, -2).to(device)
        rows = token_indices // length
        is_last = token_indices % length == self._last_positions[rows]
        self._magnitudes[rows[is_last], columns] = values[is_last].abs().float()
        self._is_routed[rows[is_last], ffn_index] = True
        if (attributions := self._attributions) is not None:

            def add_attributions(gradient: Tensor) -> None:
                attributions[:, columns].index_add_(0, rows, (values * gradient.flatten(0, -2).to(device)).float())

            keys.register_hook(add_attributions)
            self._count_saved(keys)
