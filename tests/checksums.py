"""Digests of a model directory, computed without the ledger."""

import hashlib
from pathlib import Path


def hash_files(directory, everything=False):
    """What sha256sum says of each file. The ledger's own, with the root .gitignore, count only for `everything`."""
    paths = [path for path in Path(directory).rglob("*") if path.is_file()]
    named = {path.relative_to(directory).as_posix(): path for path in paths}
    return {
        name: hashlib.sha256(path.read_bytes()).hexdigest()
        for name, path in named.items()
        if everything or not (name.startswith(".ledger/") or name == ".gitignore")
    }
