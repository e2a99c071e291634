"""How results show in IPython and Jupyter."""

from typing import Any


class Displayable:
    """A result that a notebook shows as its `str`, which is the text that its command prints."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # IPython takes a class's own __repr__, which every dataclass has, before an inherited _repr_pretty_.
        cls._repr_pretty_ = Displayable._repr_pretty_  # type: ignore[method-assign]

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
