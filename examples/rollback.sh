#!/bin/sh
# Bring a model directory to a known revision, for a deploy job. A second run changes nothing.
#
#     rollback.sh DIR REV        REV is a tag, a record's number or a digest prefix
#
# Exit 0 means that every byte in DIR is that revision's. In CI, pass the signing key as LEDGER_KEY.
set -eu

[ $# -eq 2 ] || { echo "usage: $0 DIR REV" >&2; exit 2; }
ledger() { "${PYTHON:-python3}" -m ledger "$@"; }

ledger recover "$1"                     # Recovers from a crash, and rebuilds a database that `git clean` deleted.
ledger show "$1" --rev "$2" >/dev/null  # Stop here if the revision is unknown or the history is untrusted.
ledger restore "$1"                     # Moves unrecorded files aside without deleting them.
ledger rollback "$1" --to "$2"          # With --to, unlike without it, a retry doesn't walk further back.
ledger verify "$1"
