"""Lists of FFN neurons, from an option's text or from a table."""

import operator
import re
from typing import Any, NamedTuple

from ledger import Array, SealError, StrPath, UsageError
from surgery.data.tables import Row, read_table
from surgery.data.validation import convert_all_rows


class Neuron(NamedTuple):
    """A neuron's indices and, if it comes from a catalog, the identity that it must still have."""

    layer: int
    neuron: int
    identity: str | None = None
    expert: int | None = None
    """None for a neuron of the dense FFN or of the shared expert."""

    @classmethod
    def from_location(cls, location: tuple[Any, ...]) -> "Neuron":
        """From (layer, neuron) or (layer, expert, neuron). A `Neuron` is returned as it is."""
        if isinstance(location, Neuron):
            return location
        try:
            indices = [operator.index(index) for index in location]
        except TypeError:
            indices = []
        if len(indices) not in (2, 3):
            raise UsageError(f"a neuron is (layer, neuron) or (layer, expert, neuron) as integers, not {location!r}")
        return cls(indices[0], indices[-1], None, *indices[1:-1])

    @property
    def location(self) -> tuple[int, ...]:
        """The inverse of `from_location`."""
        return (self.layer, self.neuron) if self.expert is None else (self.layer, self.expert, self.neuron)

    def require_identity(self, identities: Array, model_name: str | None = None) -> None:
        """Raise `SealError` unless the identity, if there is one, matches that in its layer's `identities`."""
        if self.identity and self.identity.lower() != identities[self.neuron].tobytes().hex():
            owner = f" of {model_name}" if model_name else ""
            raise SealError(
                f"neuron {':'.join(map(str, self.location))}{owner} doesn't have the identity that is listed for it: "
                "the list describes other weights, so scan again"
            )


def parse_neurons(text: str) -> list[Neuron]:
    """Parse a list such as "3:17,4:200", in which "5:2:17" is neuron 17 of expert 2."""
    items = text.replace(",", " ").split()
    if not all(re.fullmatch(r"\d{1,9}(:\d{1,9}){1,2}", item) for item in items):
        raise UsageError(f"neurons are written as LAYER:NEURON or LAYER:EXPERT:NEURON, such as 3:17, not {text!r}")
    return [Neuron.from_location(tuple(map(int, item.split(":")))) for item in items]


def read_neurons(path: StrPath) -> list[Neuron]:
    """Read a table with `layer`, `neuron` and optionally `identity` and `expert`, such as `scanner show` writes.

    Raises:
        InvalidRows: Some rows are invalid.
        UsageError: The file can't be read as a table.
    """
    return convert_all_rows(read_table(path, ("layer", "neuron")), _parse_row)


def _parse_row(row: Row) -> Neuron:
    layer, neuron = (re.fullmatch(r"(\d{1,9})(\.0)?", row.get_text(column)) for column in ("layer", "neuron"))
    if not (layer and neuron):
        raise UsageError("`layer` and `neuron` must be non-negative integers")
    expert = re.fullmatch(r"(\d{1,9})(\.0)?|", row.get_optional_text("expert") or "")
    if not expert:
        raise UsageError("`expert` must be a non-negative integer, or empty")
    return Neuron(
        int(layer[1]), int(neuron[1]), row.get_optional_text("identity"), int(expert[1]) if expert[1] else None
    )
