"""`sign`: checks each file against the head, and writes an OpenSSF signature over their SHA-256 digests."""

import hashlib
import json
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

from ledger.core.paths import GIT_FILES, MODEL_SIGNATURE, UNTRACKED_ANYWHERE, UNTRACKED_AT_TOP
from ledger.core.segments import Json, compute_sha256
from ledger.core.state import File
from ledger.errors import IntegrityError, Refused
from ledger.signing.openssf import build_bundle, load_ecdsa_key
from ledger.storage.resolver import ContentResolver
from ledger.storage.working_tree import find_exempt_paths, list_with_ignored
from ledger.transaction.session import Session
from ledger.utils.content import map_parallel
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath, require_outside

# model_signing's verifier leaves these out by default, and fails if a signature lists them.
_GIT_PATHS = (".gitattributes", ".github", ".gitignore")


def sign_model(session: Session, key_file: StrPath | None, output: StrPath | None) -> Json:
    directory = session.directory
    default = directory / MODEL_SIGNATURE
    path = default if output is None or Path(output).absolute() == default else require_outside(directory, output)
    key, public = load_ecdsa_key(session.keyring.home, key_file)
    exempt = find_exempt_paths(directory, session.state)
    tracked = {path: file for path, file in session.state.files.items() if path not in exempt}
    present = {path: regular for path, regular in list_with_ignored(directory, tracked).items() if path not in exempt}
    if unrecorded := sorted(path for path, _ in present.items() ^ dict.fromkeys(tracked, True).items()):
        raise IntegrityError(f"the directory has unrecorded changes, as `ledger verify` shows: {', '.join(unrecorded)}")
    ignored, has_links = _find_unsigned_paths(directory, tracked)
    hashed = map_parallel(lambda file: _compute_file_digest(session.resolver, file), list(tracked.values()))
    signed = {
        path: digest for path, digest in zip(tracked, hashed, strict=True) if path.split("/")[0] not in _GIT_PATHS
    }
    statement = {
        "_type": "https://in-toto.io/Statement/v1",
        "subject": [
            {"name": directory.name, "digest": {"sha256": compute_sha256(bytes.fromhex("".join(signed.values())))}}
        ],
        "predicateType": "https://model_signing/signature/v1.0",
        "predicate": {
            "serialization": {
                "method": "files",
                "hash_type": "sha256",
                "allow_symlinks": has_links,
                "ignore_paths": ignored,
            },
            "resources": [{"name": name, "algorithm": "sha256", "digest": digest} for name, digest in signed.items()],
        },
    }
    write_file(path, [json.dumps(build_bundle(json.dumps(statement).encode(), key)).encode()])
    return {"signature": str(path), "public_key": public and str(public), "files": len(signed)}


def _compute_file_digest(resolver: ContentResolver, file: File) -> str:
    """The digest of a whole file, from the same reading that shows each segment to be the recorded one."""
    if (resolver.directory / file.path).stat().st_size != file.size:
        raise IntegrityError(f"{file.path} has an unrecorded change")
    file_hasher = hashlib.sha256()
    with ThreadPoolExecutor(1) as pool:
        previous_update = pool.submit(file_hasher.update, b"")
        for segment, _ in resolver.list_segment_offsets(file):
            segment_hasher = hashlib.sha256()
            for block in resolver.locate_working(segment).iter_blocks():
                next_update = pool.submit(file_hasher.update, block)
                segment_hasher.update(block)
                previous_update.result()  # So that blocks don't pile up in memory.
                previous_update = next_update
            if segment_hasher.hexdigest() != segment.sha256:
                raise IntegrityError(f"{segment} has an unrecorded change")
    return file_hasher.hexdigest()


def _find_unsigned_paths(directory: Path, tracked: Collection[str]) -> tuple[list[str], bool]:
    """The paths that the signature must exclude, and whether the directory holds a link.

    model_signing inspects every path, excluded or not, and fails on a link unless the signature allows links.
    """
    # Git's files are excluded even while absent, since an upload adds them.
    unsigned, has_links = {*UNTRACKED_AT_TOP, *UNTRACKED_ANYWHERE, *_GIT_PATHS, *GIT_FILES}, False
    parents = {str(parent) for path in tracked for parent in PurePosixPath(path).parents}
    for parent, directories, names in os.walk(directory):
        for location in (Path(parent, name) for name in directories + names):
            path = location.relative_to(directory)
            if not (location.is_file() or location.is_dir()):
                raise Refused(f"{path} is a broken link or a special file, on which model_signing fails: remove it")
            has_links = has_links or location.is_symlink()
            if str(path.parent) in parents and str(path) not in parents and str(path) not in tracked:
                unsigned.add(str(path))
    return sorted(unsigned), has_links
