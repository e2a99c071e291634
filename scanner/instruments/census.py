"""The census: the norm of each module's write, relative to the residual stream that receives it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ledger import Json, UsageError
from scanner.instruments import sites
from scanner.instruments.results import Measurement, Target, draw_bars
from scanner.instruments.sites import Inputs, Patterns
from surgery.toolkit import GraftLayer, Site, get_state


@dataclass(frozen=True)
class CensusRow:
    module: str
    stream: str
    """The module whose output was taken as the stream."""
    share: float
    """The norm of the write over the norm of the stream, averaged over positions and calls."""
    norm: float
    positions: int


class Census(Measurement[CensusRow]):
    """The result of `census`, with one row for each module."""

    instrument = "census"

    def _format_rows(self) -> Iterator[tuple[object, ...]]:
        yield "module", "share", "norm", "stream"
        yield from ((row.module, f"{row.share:.2%}", f"{row.norm:.4g}", row.stream or "(model)") for row in self.rows)

    def _draw_rows(self, axes: Any) -> None:
        draw_bars(axes, self.rows, [100 * row.share for row in self.rows])
        axes.set_xlabel("norm of the write, as % of the stream's")


def census(
    target: Target,
    inputs: Inputs,
    modules: Patterns = (),
    *,
    blocks: Patterns = (),
    stream: str | Mapping[str, str] | None = None,
    part: int | None = None,
    mask: Tensor | None = None,
) -> Census:
    """Measure the norm of each module's write, relative to the residual stream's.

    Args:
        target: A tracked directory, an open model or a `Specimen`, whose ledger records the result, or an `nn.Module`.
        inputs: A tensor to call the model on, or a function that takes the model and runs it.
        modules: Patterns of modules that return their write. By default a language model's attention, FFNs and grafts.
        blocks: Patterns of modules that return their first input plus their write.
        stream: The module that returns the stream, for all modules or by name. By default the enclosing decoder layer,
            or else the nearest enclosing module that returns the write's shape.
        part: The stream's index, if that module returns several states.
        mask: True at the positions to include.

    Returns:
        A row for each module.

    Raises:
        UsageError: A pattern matches nothing, a module is never called, or its stream is missing or ambiguous.
        Refused: A result isn't finite, or the weights were changed in memory (`surgery.UncommittedChanges`).
    """

    def measure_model(model: nn.Module) -> tuple[list[CensusRow], Json]:
        by_name = dict(model.named_modules(remove_duplicate=False))
        recorders = [_WriteRecorder(site, part, mask) for site in sites.find_sites(model, modules, blocks)]
        with ExitStack() as hooks:
            for recorder in recorders:
                hooks.enter_context(recorder.site.intercept_output(recorder.record_write))
                for name in _list_stream_candidates(recorder.site, stream, by_name):
                    hooks.enter_context(by_name[name].register_forward_hook(partial(recorder.record_stream, name)))
            sites.run_model(model, inputs, mask)
        return [recorder.build_row() for recorder in recorders], {}

    return Census.measure_and_record(target, measure_model)


def _list_stream_candidates(
    site: Site, stream: str | Mapping[str, str] | None, by_name: dict[str, nn.Module]
) -> list[str]:
    pattern = stream.get(site.name) if isinstance(stream, Mapping) else stream
    if pattern is not None:
        return sites.match_names(by_name, pattern)
    if isinstance(site.module, GraftLayer):
        return [site.module.stream]
    if site.is_block:
        return [site.name]
    components = site.name.split(".")
    ancestors = [".".join(components[:end]) for end in range(len(components))]
    # Inside a decoder layer, an ancestor's output may have the stream's shape and still be only a write.
    return [name for name in ancestors if sites.is_decoder_layer(by_name[name])] or ancestors


class _WriteRecorder:
    """Buffers a module's writes until the stream that received them is returned."""

    def __init__(self, site: Site, part: int | None, mask: Tensor | None) -> None:
        self.site, self._part, self._mask = site, part, mask
        self._pending: list[tuple[Tensor, Tensor]] = []  # (returned state, write)
        self._totals: dict[str, Tensor] = {}

    def record_write(self, _output: Any, state: Tensor, residual: Tensor | None) -> None:
        self._pending.append((state, state.clone() if residual is None else state - residual.to(state)))

    def record_stream(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if not self._pending:
            return
        last_state, last_write = self._pending[-1]
        values = output.values() if isinstance(output, Mapping) else output
        items = list(values) if isinstance(output, Mapping | tuple | list) else [output]
        streams = [item for item in items if isinstance(item, Tensor) and _has_matching_shape(item, last_write)]
        if self._part is not None and len(items) > 1:
            streams = [stream for stream in streams if stream is get_state(items, name, self._part)]
        if not streams:
            return
        stream = streams[0]
        is_passthrough = stream.data_ptr() == last_state.data_ptr() and torch.equal(last_state, last_write)
        if is_passthrough and not self.site.is_block:  # `name` only wraps the module.
            return
        if len(streams) > 1 and not self.site.is_block:
            raise UsageError(f"{name} returns several states of the shape that {self.site.name} writes: specify `part`")
        stream_norms = sites.flatten_positions(stream, self._mask).norm(dim=-1)
        for _, write in self._pending:
            if write.shape != last_write.shape:
                raise UsageError(f"{self.site.name} writes tensors of different shapes within one call of {name}")
            norms = sites.flatten_positions(write.reshape(stream.shape), self._mask).norm(dim=-1).to(stream.device)
            sites.add_to_totals(self._totals, name, norms / stream_norms, norms)
        self._pending.clear()

    def build_row(self) -> CensusRow:
        if self._pending:
            raise UsageError(f"no module enclosing {self.site.name} returns a stream of its shape: specify `stream`")
        if not self._totals:
            raise UsageError(f"{self.site.name} was never called")
        share, norm, count = torch.stack(list(self._totals.values())).sum(0)
        return CensusRow(self.site.name, ", ".join(self._totals), float(share / count), float(norm / count), int(count))


def _has_matching_shape(stream: Tensor, write: Tensor) -> bool:
    # OPT flattens its positions for the FFN.
    return write.shape in (stream.shape, (stream.shape[:-1].numel(), *stream.shape[-1:]))
