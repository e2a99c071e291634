"""The options of a scan, as the API and the commands take them."""

from dataclasses import dataclass

from ledger import UsageError
from scanner.seeds import require_valid_seed


@dataclass(frozen=True)
class Settings:
    """The options of `scan`. Raises `UsageError` if one is out of range."""

    # The family-wise error rate: the probability that any neuron is significant when the classes don't differ.
    alpha: float = 0.05
    # The two-sided significance level of the test within each half.
    half_level: float = 0.01
    # The minimum Cohen's kappa between the halves' labels for a layer to be reliable.
    min_kappa: float = 0.4
    # Seeds the split into halves.
    seed: int = 0
    # Whether a label also needs a positive attribution to its class's answers. This adds a backward pass.
    attribution: bool = True

    def __post_init__(self) -> None:
        for name in ("alpha", "half_level"):
            if not 0 < getattr(self, name) < 1:
                raise UsageError(f"{name} must lie between 0 and 1, not {getattr(self, name)}")
        if not 0 <= self.min_kappa <= 1:
            raise UsageError(f"min_kappa must lie between 0 and 1, not {self.min_kappa}")
        require_valid_seed(self.seed)
