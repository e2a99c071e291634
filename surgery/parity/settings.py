"""The parity gate's limits, and the workload that it measures."""

from collections.abc import Sequence
from dataclasses import dataclass

from ledger import Criterion, UsageError

GATE_BURST = 8
LIMITS = (
    Criterion("max_logit_error", "<=", 2e-2),
    Criterion("kl", "<=", 1e-5),
    Criterion("top1_agreement", ">=", 1),
    # The control: where the prefix doesn't matter, a path that loses it would pass.
    Criterion("prefix_effect", ">", 1e-3),
)

DEFAULT_PREFIXES = (128, 512, 2048)
MAX_BURST = 1024


@dataclass(frozen=True)
class Workload:
    prefixes: Sequence[int] | None = None
    """Lengths in tokens. By default `DEFAULT_PREFIXES`, truncated to the model's context."""
    bursts: Sequence[int] = (1, GATE_BURST, 50)
    """Numbers of suffixes to time."""
    suffix: int = 32
    """Tokens in each suffix."""
    seed: int = 0

    def __post_init__(self) -> None:
        for name, sizes in (("prefixes", self.prefixes), ("bursts", self.bursts), ("suffix", [self.suffix])):
            if sizes is None and name == "prefixes":
                continue
            if not (isinstance(sizes, Sequence) and sizes and all(type(n) is int and n > 0 for n in sizes)):
                raise UsageError(f"{name} takes only positive integers, not {getattr(self, name)!r}")
        if max(self.bursts) > MAX_BURST:
            raise UsageError(f"bursts has {max(self.bursts):,} suffixes; the limit is {MAX_BURST:,}")
        if not (type(self.seed) is int and 0 <= self.seed < 2**32):
            raise UsageError(f"seed must be an integer from 0 to 2^32 - 1, not {self.seed!r}")

    def get_prefix_lengths(self, context: int) -> list[int]:
        """The prefix lengths for a model that reads `context` tokens, ascending."""
        max_length = context - self.suffix
        if (longest := max(self.prefixes or [1])) > max_length:
            raise UsageError(
                f"a prefix of {longest:,} and a suffix of {self.suffix:,} don't fit the model's context of {context:,}"
            )
        return sorted({min(length, max_length) for length in self.prefixes or DEFAULT_PREFIXES})
