"""What the report says of signers, edits, origins and scans.

Anyone may give a change any kind and details, so an edit or a scan is recognised by its whole form.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from ledger.core.changes import Changed
from ledger.core.criteria import Criterion
from ledger.core.records import Record
from ledger.core.segments import Json, Location, Tensor
from ledger.core.state import State
from ledger.errors import LedgerError
from ledger.operations.diff.entries import get_natural_sort_key, split_tensor_name
from ledger.operations.queries import read_attachment
from ledger.transaction.session import Session

_PARSE_ERRORS = (LedgerError, LookupError, TypeError, ValueError, AttributeError)
_ROWS_PER_RECORD = 40
_MAX_LISTED_TENSOR_COUNT = 2000
"""A few rows say little of a larger record, and would take parsing all of it."""


def group_by_signer(records: Sequence[Record]) -> dict[str, list[Record]]:
    result = defaultdict(list)
    for record in records:
        result[record.key].append(record)
    return result


@dataclass(frozen=True)
class Edit:
    record: Record
    gate: list[tuple[Criterion, float | None]]
    facts: list[tuple[str, str, str]] | None
    """Each fact's outcome, prompt and target. None where the text is left out or isn't in this copy."""


def list_edits(session: Session, records: Sequence[Record], with_facts: bool) -> list[Edit]:
    result = []
    for record in records:
        with suppress(*_PARSE_ERRORS):
            gate = record.details["gate"]
            limits = [(Criterion(**criterion), gate["figures"][criterion["metric"]]) for criterion in gate["criteria"]]
            if "editor" in record.details:
                result.append(Edit(record, limits, _read_facts(session, record) if with_facts else None))
    return result


def _read_facts(session: Session, record: Record) -> list[tuple[str, str, str]] | None:
    with suppress(*_PARSE_ERRORS):
        lists = json.loads(read_attachment(session.directory, record, "facts"))
        rows = ((outcome, row) for outcome in ("installed", "missed", "removed") for row in lists[outcome])
        return [(outcome, row["prompt"].replace("{}", row["subject"], 1), row["target"]) for outcome, row in rows]
    return None


class Origin(NamedTuple):
    tensor: Tensor
    record: Record
    change: Changed


def list_origins(state: State, lineage: Sequence[Record]) -> list[Origin]:
    """Each tensor with the change in force that gave it its bytes.

    Records that account for few tensors come first, so that a truncated list still has an edit among 50,000 tensors.
    """
    remaining: dict[Location, Tensor] = {(tensor.file, tensor.name): tensor for tensor in state.tensors()}
    groups = []
    for record in takewhile(lambda _: remaining, lineage):
        changes = [change for change in record.tensors if change.location in remaining]
        changes.sort(key=lambda change: get_natural_sort_key(change.name))
        groups.append([Origin(remaining.pop(change.location), record, change) for change in changes])
    return [origin for group in sorted(groups, key=len) for origin in group]


def group_by_layer(origins: Sequence[Origin]) -> dict[str | None, list[Origin]]:
    layers = defaultdict(list)
    for origin in sorted(origins, key=lambda origin: get_natural_sort_key(origin.tensor.name)):
        layers[split_tensor_name(origin.tensor.name)[0]].append(origin)
    return {layer: layers[layer] for layer in sorted(layers, key=get_natural_sort_key)}


def select_changes(records: Sequence[Record], row_count: int) -> dict[int, Sequence[Changed]]:
    """The changes to list for each record, newest first, until `row_count` rows are used."""
    selected: dict[int, Sequence[Changed]] = {}
    for record in reversed(records):
        is_listed = row_count > 0 and record.tensor_count <= _MAX_LISTED_TENSOR_COUNT
        selected[record.number] = (record.changes if is_listed else record.files)[: min(row_count, _ROWS_PER_RECORD)]
        row_count -= len(selected[record.number])
    return selected


def find_newest_scan(session: Session, records: Sequence[Record]) -> Json | None:
    for record in reversed(records):
        match record.kind, record.details:
            case "scan", {"neurons": int(), "labelled": int(), "labels": dict(), "reasons": dict(), "layers": list()}:
                is_current = (
                    record.state == records[-1].state
                    or session.history.get_state(record).fingerprint() == session.history.get_state().fingerprint()
                )
                return record.details | {"record": record.number, "current": is_current}
    return None
