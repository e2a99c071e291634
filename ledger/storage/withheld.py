"""The private attachments that a pull or a clone didn't fetch, so that `verify --deep` can tell them from lost ones."""

import json
from collections.abc import Set
from pathlib import Path

from ledger.utils.documents import decode_json
from ledger.utils.durable import write_file

WITHHELD = "withheld.json"


def read_withheld_digests(store_root: Path) -> set[str]:
    """A damaged list counts as empty."""
    path = store_root / WITHHELD
    try:
        return decode_json(path.read_bytes(), set[str]) if path.is_file() else set()
    except ValueError:
        return set()


def write_withheld_digests(store_root: Path, digests: Set[str]) -> None:
    if digests != read_withheld_digests(store_root):
        write_file(store_root / WITHHELD, [json.dumps(sorted(digests)).encode()])
