"""The parity gate's results. A refusal contains no timing."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from ledger import Criterion, Displayable, Json, Refused, find_unmet, format_count, format_size, format_table
from surgery.parity.settings import LIMITS


@dataclass(frozen=True)
class Check:
    """One burst against the cold path, at its worst position. A metric that isn't finite is None."""

    prefix: int
    burst: int
    max_logit_error: float | None
    kl: float | None
    top1_agreement: float
    prefix_effect: float | None
    """The largest change of a logit when the prefix is dropped."""

    @property
    def unmet_limits(self) -> list[Criterion]:
        return find_unmet(LIMITS, asdict(self))


@dataclass(frozen=True)
class Timing:
    prefix: int
    burst: int
    cold_seconds: float
    warm_seconds: float
    """Includes the prefill."""

    @property
    def speedup(self) -> float:
        return self.cold_seconds / self.warm_seconds


@dataclass(frozen=True)
class CacheSize:
    prefix: int
    kv_bytes: int
    recurrent_bytes: int


@dataclass(frozen=True)
class Parity(Displayable):
    """The result of `check_parity`, for a path that met every limit."""

    checks: list[Check]
    timings: list[Timing]
    suffix: int
    cache: list[CacheSize]
    """Empty for a custom path, whose state the gate doesn't see."""
    crossover: int | None
    """The prefix length from which the keys and values are larger than the recurrent state. None if there is none."""

    def to_json(self) -> Json:
        return _serialize_verdict(True, self.checks) | {
            "suffix": self.suffix,
            "timings": [asdict(timing) | {"speedup": timing.speedup} for timing in self.timings],
            "cache": list(map(asdict, self.cache)),
            "crossover": self.crossover,
        }

    def table(self) -> list[str]:
        times = [
            (t.prefix, t.burst, f"{t.cold_seconds:.3f} s", f"{t.warm_seconds:.3f} s", f"{t.speedup:.1f}x")
            for t in self.timings
        ]
        lines = [
            f"Parity holds, on suffixes of {format_count(self.suffix, 'token')}.",
            "",
            *_format_checks(self.checks),
        ]
        lines += ["", *format_table([("prefix", "burst", "cold", "warm", "speed-up"), *times])]
        if self.cache:
            sizes = [(c.prefix, format_size(c.kv_bytes), format_size(c.recurrent_bytes)) for c in self.cache]
            lines += ["", *format_table([("prefix", "attention KV", "recurrent state"), *sizes])]
            crossover_line = f"KV outweighs the recurrent state from a prefix of {self.crossover or 0:,}."
            lines.append(crossover_line if self.crossover else "There is no crossover.")
        return lines

    def __str__(self) -> str:
        return "\n".join(self.table())


class ParityRefused(Refused):
    """The path doesn't give the cold path's logits, or that couldn't be shown. `checks` has the measurements."""

    def __init__(self, reason: str, checks: Sequence[Check] = ()) -> None:
        super().__init__(reason)
        self.checks = list(checks)

    def to_json(self) -> Json:
        return _serialize_verdict(False, self.checks) | {"error": str(self)}

    def table(self) -> list[str]:
        return [f"Refused: {self}.", *(["", *_format_checks(self.checks)] if self.checks else [])]


def _serialize_verdict(passed: bool, checks: Sequence[Check]) -> Json:
    return {"passed": passed, "limits": [limit.to_json() for limit in LIMITS], "checks": list(map(asdict, checks))}


def _format_checks(checks: Sequence[Check]) -> list[str]:
    def format_cells(check: Check) -> Iterator[object]:
        yield from (check.prefix, check.burst)
        for value in (getattr(check, limit.metric) for limit in LIMITS):
            yield "not finite" if value is None else f"{value:.4g}"

    return format_table([("prefix", "burst", *LIMITS), *(tuple(format_cells(check)) for check in checks)])
