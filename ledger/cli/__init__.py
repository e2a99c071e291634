"""The `ledger` command: a thin layer over the Python API."""

import atexit
import gc
import sys

from ledger import console
from ledger.cli import auditing, changing, keys, lineage, reading, remotes, sharing

app = console.create_group(
    "Track a checkpoint in a signed history, prove what changed, and roll it back bit for bit.",
    *(command for group in (changing, reading, auditing, lineage, sharing, remotes) for command in group.commands),
)
app.add_command(keys.key, "key")


def main() -> None:
    # Start-up is most of a short command. Collecting garbage among the imports and at exit would add a fifth to it,
    # and at the default interval the hashing threads would stall while the records are being checked.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    sys.setswitchinterval(0.0001)
    console.run_group(app, "ledger")
