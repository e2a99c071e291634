"""Locations of the database and the store, relative to a tracked directory."""

import os
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY

DATABASE = f"{LEDGER_DIRECTORY}/ledger.db"
STORE = f"{LEDGER_DIRECTORY}/store"
# `git clean` skips a nested repository only if the index has no file under it, and format 1 users committed
# store/README. So the data is one level below the store.
STORE_DATA = f"{STORE}/data"
FORMAT_1_STORE_DATA = f"{STORE}/.git"

# Entries of the store's data directory.
OBJECTS, PACKS, RECORDS, CACHE, WORK, SALVAGE = "objects", "packs", "records", "cache", "work", "salvage"
INHERITED, MODES = "inherited.json", "modes.json"


def locate_store(directory: Path) -> Path:
    """The store's data directory: that of format 1 until it is migrated. It may not exist."""
    current, previous = directory / STORE_DATA, directory / FORMAT_1_STORE_DATA
    return previous if not os.path.lexists(current) and os.path.lexists(previous) else current


INTERRUPTED_MESSAGE = "a change was interrupted: `ledger recover` finishes or undoes it"


UNRECORDED_HINT = "`ledger commit` records the change and `ledger restore` reverts it"
