"""The options of a trace, as the API and the command take them."""

from dataclasses import dataclass

from ledger import UsageError
from scanner.seeds import require_valid_seed

SITES = ("residual", "ffn", "attention")


@dataclass(frozen=True)
class TraceSettings:
    """The options of `trace`. Raises `UsageError` if one is out of range."""

    # The output to restore: that of the layer, its FFN or experts, or its attention or recurrence.
    site: str = "residual"
    # The number of adjacent layers restored at once. By default 1 for "residual", and otherwise a fifth of the layers.
    window: int | None = None
    # The number of corrupted runs to average over.
    samples: int = 10
    # The noise's scale, in standard deviations of the token embeddings as layer 0 receives them.
    noise: float = 3.0
    seed: int = 0

    def __post_init__(self) -> None:
        if self.site not in SITES:
            raise UsageError(f"site must be one of {', '.join(SITES)}, not {self.site!r}")
        if self.window is not None and (self.window < 1 or (self.site == "residual" and self.window > 1)):
            raise UsageError(f"window must be 1, or more for the sites ffn and attention, not {self.window}")
        if not 1 <= self.samples <= 1000:
            raise UsageError(f"samples must lie between 1 and 1000, not {self.samples}")
        if not 0 < self.noise <= 1000:
            raise UsageError(f"noise must lie between 0 and 1000, not {self.noise}")
        require_valid_seed(self.seed)
