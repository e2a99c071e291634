"""The log of records, and their attachments."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from ledger.core.pruning import find_pruned_revisions
from ledger.core.records import Record, format_extent
from ledger.errors import IntegrityError, UsageError
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.transaction.commit import SALT_SIZE
from ledger.transaction.session import Session
from ledger.utils.notebook import Displayable
from ledger.utils.text import format_table

_METRIC_LABELS = {"step": "step", "loss": "loss", "learning_rate": "lr", "grad_norm": "grad norm"}


class Log(Displayable, list[Record]):
    def __str__(self) -> str:
        return "\n".join(format_log(self, lambda record: record.message))


def read_log(session: Session, limit: int | None) -> Log:
    return Log(reversed(list(itertools.islice(session.history.iter_records(), limit))))


def format_log(records: Sequence[Record], message: Callable[[Record], str]) -> list[str]:
    """A row for each record, with a column for each training metric that one of them has."""
    metrics = [format_metrics(record) for record in records]
    columns = [label for label in _METRIC_LABELS.values() if any(label in values for values in metrics)]
    pruned = find_pruned_revisions(records)
    rows = (
        (
            record.number,
            record.digest[:12],
            record.time,
            record.author + " [REVOKED KEY]" * record.revoked,
            record.kind + " [pruned]" * (record.number in pruned),
            format_extent(record),
            *(values.get(label, "-") for label in columns),
            message(record),
        )
        for record, values in zip(records, metrics, strict=True)
    )
    return format_table([("rev", "digest", "time", "author", "kind", "changed", *columns, "message"), *rows])


def format_metrics(record: Record) -> dict[str, str]:
    """The training metrics among the record's details, by label. A non-finite one is stored as a string."""
    values = ((label, record.details.get(name)) for name, label in _METRIC_LABELS.items())
    return {
        label: f"{value:.4g}" if isinstance(value, float) else str(value)
        for label, value in values
        if type(value) in (int, float) or value in ("nan", "inf", "-inf")
    }


def read_attachment(directory: Path, record: Record, name: str) -> bytes:
    if name not in record.attachments:
        raise UsageError(f"record {record.number} has no attachment {name}")
    if (data := LocalObjectStore(directory).read(record.attachments[name])) is None:
        raise IntegrityError(
            f"attachment {name} of record {record.number} is unavailable: this is a published copy or a clone without "
            "it (`ledger pull --facts` fetches it), or it is damaged"
        )
    return bytes(data[SALT_SIZE:])
