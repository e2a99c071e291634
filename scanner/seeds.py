"""The range of a seed."""

from ledger import UsageError


def require_valid_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed must lie between 0 and {2**32 - 1}, not {seed}")
