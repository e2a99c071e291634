"""Progress of long steps, on stderr."""

__lazy_modules__ = ["tqdm.auto"]

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm


@contextmanager
def track_progress(description: str, total: int | None = None, unit: str = "it") -> Iterator[Callable[[int], object]]:
    """Yield a function that advances the step by a count. A step that ends within a second shows nothing."""
    is_interactive = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    if unit == "B" and not is_interactive:
        yield lambda count: None
        return

    # A log file gets a line now and then, where a terminal gets a live bar.
    delay, interval = (1, 0.1) if is_interactive else (3, 10)
    with tqdm(
        desc=description, total=total, unit=unit, unit_scale=unit == "B", leave=False, delay=delay, mininterval=interval
    ) as bar:
        yield bar.update
