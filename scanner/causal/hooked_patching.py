"""The passes of a causal trace as whole rows through the model's own code, for any architecture.

`PatchingRunner` is several times faster, but needs layers that can be skipped and a site that `ModelRunner` exposes.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from surgery.toolkit import ArchitectureAdapter, Layer, Site, use_fast_kernels, use_mode

_BATCH_TOKENS = 1024


def find_site_modules(adapter: ArchitectureAdapter, layer: Layer, site: str) -> list[Site]:
    """The modules of `layer` whose outputs `site` restores. A layer may have none."""
    modules = []
    if site == "residual":
        modules = [layer.block]
    elif site == "attention":
        modules = [module for module in (layer.attention, layer.recurrence) if module is not None]
    else:
        if layer.experts:
            # The router's parent also holds any shared expert, and the gate on that expert's output.
            parent = adapter.model.get_submodule(layer.experts.path.rpartition(".")[0])
            modules = [layer.experts.module if parent is layer.block else parent]
        if layer.ffn and not any(layer.ffn.down.module in module.modules() for module in modules):
            modules.append(adapter.get_ffn(layer.index).down.module)
    return [Site(f"the {site} site of {layer.path}", module, False) for module in modules]


class HookedPatchingRunner:
    """Has the arguments and the interface of `PatchingRunner`. Row 0 of each batch is the clean run."""

    def __init__(
        self,
        adapter: ArchitectureAdapter,
        site: str,
        prompt: Sequence[int],
        answer: Sequence[int],
        subject_start: int,
        noise: Tensor,
    ):
        self._adapter, self._noise, self._subject_start, self._prompt_length = (
            adapter,
            noise,
            subject_start,
            len(prompt),
        )
        self._sites = [find_site_modules(adapter, layer, site) for layer in adapter.layers]
        self._tokens = torch.tensor([*prompt, *answer[:-1]], device=noise.device)
        self._answer = torch.tensor(answer, device=noise.device)
        self.clean, corrupted = self._run_rows([subject_start], range(0))
        self.corrupted = float(corrupted[0])

    def restore_layers(self, layers: range) -> Tensor:
        """[prompt tokens]: the answer's mean probability when the site's output in `layers` is the clean one."""
        result = torch.full((self._prompt_length,), self.corrupted)
        if any(self._sites[layer] for layer in layers):
            result[self._subject_start :] = self._run_rows(range(self._subject_start, self._prompt_length), layers)[1]
        return result

    def _run_rows(self, positions: Sequence[int], layers: range) -> tuple[float, Tensor]:
        """The clean probability, and the mean over the noise samples with each of `positions` restored."""
        pairs = torch.cartesian_prod(torch.tensor(positions), torch.arange(len(self._noise)))
        batch_size = max(1, _BATCH_TOKENS // len(self._tokens))
        batches = [self._run_batch(batch[:, 0], batch[:, 1], layers) for batch in pairs.split(batch_size)]
        return float(batches[0][0]), torch.cat([batch[1:] for batch in batches]).view(len(positions), -1).mean(-1)

    def _run_batch(self, positions: Tensor, samples: Tensor, layers: range) -> Tensor:
        model, tokens = self._adapter.model, self._tokens.repeat(1 + len(samples), 1)

        def add_noise(_block: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            states, subject = args[0].clone(), slice(self._subject_start, self._subject_start + self._noise.shape[1])
            states[..., 1:, subject, :] += self._noise[samples].to(states.device)
            return states, *args[1:]

        with ExitStack() as hooks, use_mode(model, training=False), use_fast_kernels(model):
            hooks.enter_context(self._adapter.blocks[0].register_forward_pre_hook(add_noise))
            hooks.enter_context(
                model.get_output_embeddings().register_forward_pre_hook(
                    lambda _, args: args[0][:, -len(self._answer) :]
                )
            )
            for site in (site for layer in layers for site in self._sites[layer]):
                hooks.enter_context(site.intercept_output(partial(_restore_positions, tokens.shape, positions)))
            probabilities = model(tokens, use_cache=False).logits.softmax(-1)
        answer = self._answer.to(probabilities.device).expand(len(tokens), -1)
        return probabilities.gather(2, answer[..., None]).flatten(1).prod(-1).cpu()  # type: ignore[no-any-return]


def _restore_positions(
    shape: torch.Size, positions: Tensor, output: Any, state: Tensor, residual: Tensor | None
) -> Any:
    """Copy the write at `positions[i]` from row 0 to row i + 1."""
    # Experts flatten rows and positions, and Gemma 3n has several streams in a leading dimension.
    write = (state.clone() if residual is None else state - residual).reshape(-1, *shape, state.shape[-1])
    write[:, torch.arange(1, shape[0]), positions] = write[:, 0, positions]
    restored = write.view_as(state) if residual is None else write.view_as(state) + residual
    return (restored, *output[1:]) if isinstance(output, tuple | list) else restored
