"""Run a fast path and the cold path on the same tokens. Every output that is timed is also checked."""

import copy
import math
import sys
import time
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

import ledger
from ledger import LEDGER_DIRECTORY, UsageError
from surgery.architectures.config import get_context_length
from surgery.evaluation.divergence import compare_logits
from surgery.models.language_model import VersionedLanguageModel
from surgery.models.loading import load_model
from surgery.parity.paths import BATCH_TOKENS, FastPath, Prefill, run_cold_path
from surgery.parity.results import CacheSize, Check, Parity, ParityRefused, Timing
from surgery.parity.settings import GATE_BURST, Workload
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.devices import Device, require_float32
from surgery.runtime.modes import use_mode
from surgery.runtime.numerics.upcast import has_float32_calls

_MAX_BURST_LOGITS = 1 << 30  # 4 GiB, which each of the two paths holds.
# No elapsed time and no rate, since the gate may yet refuse.
_PROGRESS: dict[str, Any] = {"bar_format": "Parity: {percentage:.0f}% of the cold tokens", "leave": False, "delay": 2}


def check_parity(target: Any, path: FastPath | None = None, *, device: Device = None, **workload: Any) -> Parity:
    """Compare a fast path's logits with the cold path's in float32, and time both.

    Args:
        target: A model from `surgery.open`, a directory (tracked or not), or a transformers model.
        path: A function of (model, prefix [length], suffixes [burst, tokens]) that returns the logits
            [burst, tokens, vocabulary]. By default `warm_path`.
        device: Where to load a directory.
        **workload: `prefixes` (lengths in tokens), `bursts` (numbers of suffixes), `suffix` (its length) and `seed`.

    Returns:
        The checks, timings and cache sizes of a path that met every limit.

    Raises:
        ParityRefused: A limit isn't met, or the model's state can't be cloned.
        UsageError: The workload doesn't fit the model, or `path` returns another shape.
    """
    settings = Workload(**workload)
    model = _resolve_model(target, device)
    lengths = settings.get_prefix_lengths(get_context_length(model.config))
    runner = _ParityRunner(model, path, settings, lengths[-1])
    token_count = sum(length + settings.suffix for length in lengths) * len(runner.suffixes)
    with (
        torch.no_grad(),
        torch.autocast(model.device.type, enabled=False),
        use_mode(model, training=False),
        use_fast_kernels(model, pack=True),
        tqdm(total=token_count, mininterval=0.1 if sys.stderr.isatty() else 10, **_PROGRESS) as progress,
    ):
        require_float32(model.device)
        runner.warm_up(lengths[0])
        timings = [timing for length in lengths for timing in runner.measure_prefix(length, progress.update)]
    cache_sizes = [] if path else [runner.cache_sizes[length] for length in lengths]
    return Parity(runner.checks, timings, settings.suffix, cache_sizes, runner.crossover)


class _ParityRunner:
    def __init__(self, model: Any, path: FastPath | None, workload: Workload, max_prefix_length: int) -> None:
        self._model, self._path, self._workload = model, path or self._run_warm_path, workload
        self._bursts = sorted({GATE_BURST, *workload.bursts})
        self.checks: list[Check] = []
        self.cache_sizes: dict[int, CacheSize] = {}
        self.crossover: int | None = None

        vocab_size, suffix_count = model.config.get_text_config().vocab_size, self._bursts[-1]
        if suffix_count > vocab_size or suffix_count * workload.suffix * vocab_size > _MAX_BURST_LOGITS:
            raise UsageError(
                f"{suffix_count:,} suffixes of {workload.suffix:,} tokens are too many for a vocabulary of "
                f"{vocab_size:,}: each needs a distinct first token, and their logits are limited to 4 GiB"
            )
        generator = torch.Generator().manual_seed(workload.seed)
        first_tokens = torch.randperm(vocab_size, generator=generator)[:suffix_count, None]
        other_tokens = torch.randint(vocab_size, (suffix_count, workload.suffix - 1), generator=generator)
        self.suffixes = torch.cat([first_tokens, other_tokens], 1).to(model.device)
        self._prefix = torch.randint(vocab_size, (max_prefix_length,), generator=generator).to(model.device)

    def warm_up(self, length: int) -> None:
        """Keep one-time costs out of both timings, and compute the control's logits, which have no prefix."""
        self._control_logits = run_cold_path(self._model, self._prefix[:0], self.suffixes[:GATE_BURST])
        self._path(self._model, self._prefix[: min(length, 16)].clone(), self.suffixes[:GATE_BURST].clone())

    def measure_prefix(self, length: int, advance: Callable[[int], object]) -> list[Timing]:
        """Each suffix takes the cold path once. A burst's cold time is the sum over the suffixes that it holds."""
        prefix, row_length, cold_logits = self._prefix[:length], length + self._workload.suffix, list[Tensor]()
        cold_seconds, prefix_effect, timings = dict[int, float](), None, []
        # The gate's own burst comes first, so a wrong path is refused before the long cold runs.
        for burst in sorted(self._bursts, key=lambda size: size != GATE_BURST):
            for end in (size for size in self._bursts if len(cold_logits) < size <= burst):
                cold_seconds[end] = cold_seconds.get(len(cold_logits), 0.0)
                for batch in self.suffixes[len(cold_logits) : end].split(max(1, BATCH_TOKENS // row_length)):
                    logits, seconds = self._time_path(run_cold_path, prefix, batch)
                    cold_logits.extend(logits)
                    cold_seconds[end] += seconds
                    advance(len(batch) * row_length)
            if burst == GATE_BURST:
                prefix_effect = _compute_finite_max((torch.stack(cold_logits) - self._control_logits).abs())
            logits, seconds = self._time_path(self._path, prefix, self.suffixes[:burst])
            self._check_logits(length, cold_logits[:burst], logits, prefix_effect)
            timings.append(Timing(length, burst, cold_seconds[burst], seconds))
        self.checks.sort(key=lambda check: (check.prefix, check.burst))
        return sorted((t for t in timings if t.burst in self._workload.bursts), key=lambda timing: timing.burst)

    def _run_warm_path(self, model: Any, prefix: Tensor, suffixes: Tensor) -> Tensor:
        prefill = Prefill(model, prefix)
        self.cache_sizes[len(prefix)], self.crossover = prefill.size, prefill.compute_crossover()
        return prefill.compute_logits(suffixes)

    def _time_path(self, path: FastPath, prefix: Tensor, suffixes: Tensor) -> tuple[Tensor, float]:
        inputs, start = (prefix.clone(), suffixes.clone()), time.perf_counter()
        logits = path(self._model, *inputs)
        if prefix.device.type != "cpu":
            torch.accelerator.synchronize(prefix.device)
        return logits, time.perf_counter() - start

    def _check_logits(self, length: int, expected: list[Tensor], actual: Any, prefix_effect: float | None) -> None:
        shape = (len(expected), *expected[0].shape)
        if not (isinstance(actual, Tensor) and actual.shape == shape):
            returned = list(actual.shape) if isinstance(actual, Tensor) else type(actual).__name__
            raise UsageError(f"path must return the logits at every suffix position, {list(shape)}, not {returned}")
        rows = [compare_logits(a, b.to(a.device)) for a, b in zip(expected, actual, strict=True)]
        kl, errors, agrees = (torch.cat(column) for column in zip(*rows, strict=True))
        maxima, agreement = (_compute_finite_max(errors), _compute_finite_max(kl)), int(agrees.sum()) / len(agrees)
        self.checks.append(Check(length, len(expected), *maxima, agreement, prefix_effect))
        if unmet := self.checks[-1].unmet_limits:
            cause = "the path doesn't give the cold path's logits"
            if any(limit.metric == "prefix_effect" for limit in unmet):
                cause = "the control doesn't show that this model reads the prefix, so agreement would prove nothing"
            limits = ", ".join(map(str, unmet))
            raise ParityRefused(f"{cause} (not met at a prefix of {length:,}: {limits})", self.checks)


def _compute_finite_max(values: Tensor) -> float | None:
    return maximum if math.isfinite(maximum := float(values.max())) else None


def _resolve_model(target: Any, device: Device) -> Any:
    if isinstance(target, str | PathLike):
        if not (directory := Path(target)).is_dir():
            raise UsageError(f"there is no directory {directory}")
        if not (directory / LEDGER_DIRECTORY).exists():
            return load_model(directory, device=device)
        target = VersionedLanguageModel(ledger.open(directory), device=device)
    elif device is not None:
        raise UsageError(f"device={device!r} applies only to a directory, and this model is loaded already")
    model = target if isinstance(target, nn.Module) else getattr(target, "model", None)
    if not (isinstance(model, nn.Module) and hasattr(model, "generate")):
        raise UsageError(f"target must be a directory or a causal language model, not {type(target).__name__}")
    is_float32 = all(parameter.dtype == torch.float32 for parameter in model.parameters())
    return model if is_float32 or has_float32_calls(model) else copy.deepcopy(model).float()
