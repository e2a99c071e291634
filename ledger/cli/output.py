"""Output that several commands share."""

from contextlib import suppress

import ledger
from ledger import console
from ledger.errors import IntegrityError


def format_message(repository: "ledger.Ledger", record: "ledger.Record") -> str:
    """The record's message, and its private summary where the store has it."""
    with suppress(IntegrityError):
        if "summary" in record.attachments:
            return f"{record.message}: {repository.attachment(record, 'summary').decode(errors='replace')}"
    return record.message


def serialize_result(record: "ledger.Record | None") -> dict[str, object]:
    """The JSON of a command that may have had nothing to do."""
    return {"changed": record is not None, "record": record and record.to_json()}


def print_record(as_json: bool, record: "ledger.Record | None", fallback: str = "") -> None:
    """Print the record that a command committed, or `fallback` if it had nothing to do."""
    console.print_result(as_json, serialize_result(record), ledger.format_commit_result(record, fallback))
