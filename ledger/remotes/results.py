"""What a push or a pull did."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from ledger.core.segments import Json
from ledger.utils.notebook import Displayable
from ledger.utils.text import escape_text, format_count, format_size


@dataclass(frozen=True)
class TransferResult(Displayable):
    url: str
    revision: int
    """The number of the directory's head afterwards."""
    head: str
    """Its digest."""
    records: int
    objects: int
    bytes: int
    """What this call sent or received. Objects that an interrupted call transferred don't count."""
    unavailable: int
    """Objects of earlier revisions, or requested attachments, that neither side has."""
    withheld: int
    """Private attachments that the receiver lacks, and that `facts=True` would transfer."""

    def to_json(self) -> Json:
        return asdict(self)

    def _format_summary(self) -> Iterator[str]:
        raise NotImplementedError

    def _format_counts(self) -> str:
        counts = f"{format_count(self.records, 'record')} and {format_count(self.objects, 'object')}"
        return f"{counts} ({format_size(self.bytes)})"

    def format_lines(self) -> Iterator[str]:
        yield from self._format_summary()
        yield from self.format_notes()

    def format_notes(self) -> Iterator[str]:
        if self.withheld:
            count = format_count(self.withheld, "private attachment")
            yield f"Left out {count}, such as the facts' text: --facts transfers them."
        if self.unavailable:
            yield f"Neither side has {format_count(self.unavailable, 'object')}: `ledger verify --deep` names them."

    def __str__(self) -> str:
        return "\n".join(map(escape_text, self.format_lines()))


@dataclass(frozen=True)
class PushResult(TransferResult):
    """What `Ledger.push` or `Ledger.bundle` wrote."""

    first_use: bool
    """Whether this was the first upload to `url` from this machine, which logs that earlier weights travel too."""

    def _format_summary(self) -> Iterator[str]:
        position = f"record {self.revision} {self.head[:12]}"
        if self.records or self.objects or self.bytes:
            yield f"Wrote {self._format_counts()} to {self.url}, which is now at {position}."
        else:
            yield f"Nothing to push: {self.url} is at {position}."


@dataclass(frozen=True)
class PullResult(TransferResult):
    """What `Ledger.pull` fetched."""

    rebased: dict[int, int]
    """The new number of each local record that was signed again."""
    ahead: int
    """The number of local records that the remote lacks."""

    def _format_summary(self) -> Iterator[str]:
        position = f"The head is record {self.revision} {self.head[:12]}."
        if self.records or self.objects:
            yield f"Fetched {self._format_counts()} from {self.url}. {position}"
        else:
            yield f"Nothing to pull from {self.url}. {position}"
        if self.rebased:
            moves = ", ".join(f"{old} is now {new}" for old, new in list(self.rebased.items())[-10:])
            yield f"Signed {format_count(len(self.rebased), 'local record')} again, on top of the remote's: {moves}."
        if 0 < len(self.rebased) < self.ahead:
            yield "Tagged, measured and undone local revisions keep their exact weights, between two rollbacks."
        if self.ahead:
            yield f"The remote lacks {format_count(self.ahead, 'local record')}: `ledger push` sends them."
