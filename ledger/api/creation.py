"""Record 0: tracking a directory, a copy of one, or a model that is built tensor by tensor."""

__lazy_modules__ = [
    "ledger.formats.hub",
    "ledger.formats.output_directory",
    "ledger.operations",
    "ledger.remotes.pull",
    "ledger.transaction.change",
    "ledger.transaction.commit",
    "ledger.transaction.plan",
]

import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ledger.api.repository import Ledger
from ledger.core.paths import LEDGER_DIRECTORY
from ledger.core.records import INIT, Record
from ledger.core.segments import Json
from ledger.core.state import State
from ledger.errors import UsageError
from ledger.formats.checkpoint import CheckpointListing, list_checkpoint
from ledger.formats.directory_scan import resolve_tracked_directory
from ledger.formats.hub import locate_model, require_outside_hub_cache
from ledger.formats.output_directory import create_directory
from ledger.operations import patches
from ledger.remotes.pull import PullOptions, clone_history
from ledger.signing.heads import forget_head, read_remembered_head, remember_head
from ledger.signing.keys import Keyring
from ledger.storage.history import Revision
from ledger.storage.stat_cache import StatCache
from ledger.storage.store_setup import GITIGNORE, read_gitignore
from ledger.transaction.change import Change, open_change
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from ledger.transaction.session import SessionFactory
from ledger.utils.content import Content, map_parallel
from ledger.utils.durable import copy_file
from ledger.utils.paths import StrPath, require_not_nested, resolve_path


def open(folder: StrPath = ".", keys: Iterable[StrPath] = ()) -> Ledger:
    """Open the ledger of a tracked directory.

    Args:
        folder: The tracked directory.
        keys: Public key files to trust in addition to the user's.

    Returns:
        The ledger. Its history is checked by each later call.

    Raises:
        UsageError: `folder` doesn't exist or isn't tracked.
    """
    return Ledger(resolve_tracked_directory(folder), keys)


def init(
    folder: StrPath = ".",
    source: StrPath | None = None,
    *,
    message: str | None = None,
    details: Json | None = None,
    thin: bool = False,
) -> Ledger:
    """Start tracking a directory, or a new copy of another model.

    Args:
        folder: The model directory. With `source`, it must be absent or empty.
        source: A directory or Hub id to copy the files from.
        message: The message of record 0.
        details: Public JSON values to sign with record 0.
        thin: Store a tensor only when it first changes, instead of copying the weights now.

    Returns:
        The new ledger.

    Raises:
        UsageError: `folder` is tracked already, or `source` can't be found.
        FormatError: The files can't be tracked.
    """
    target, details = _resolve_target(folder), {**(details or {}), "thin": thin}
    if source is None:
        _start_history(list_checkpoint(target).require_trackable(), message or "Start tracking", details)
        return Ledger(target)
    with _build_directory(target) as partial:
        origin, name = locate_model(source)
        require_not_nested(origin, target)
        listing = list_checkpoint(origin).require_trackable()
        for path in listing.headers:
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
        list(map_parallel(lambda path: copy_file(origin / path, partial / path), list(listing.headers)))
        _start_history(
            list_checkpoint(partial).require_trackable(),
            message or f"Start from {name}",
            details | {"source": name},
        )
    return Ledger(target)


@contextmanager
def create(folder: StrPath, message: str, *, details: Json | None = None, thin: bool = False) -> Iterator[Change]:
    """Build a new tracked directory from a change, which becomes record 0. An exception leaves nothing behind.

    Args:
        folder: An absent or empty directory.
        message: The message of record 0.
        details: Public JSON values to sign with the record.
        thin: Leave the tensors out of the store.

    Yields:
        The change to add tensors and files to.

    Raises:
        UsageError: `folder` isn't empty.
        FormatError: The result has no loadable weights.
    """
    with (
        _build_directory(_resolve_target(folder)) as partial,
        open_change(partial, State(), partial, {**(details or {}), "thin": thin}) as change,
    ):
        yield change
        with SessionFactory(partial).open_write(new=True) as session:
            change._commit(session, CommitPlan(INIT, message, State(), thin=thin))


def apply(folder: StrPath, patch: StrPath, keys: Iterable[StrPath] = ()) -> Record | None:
    """Apply a signed patch. An untracked base gets a thin ledger first, so that the patch can be rolled back.

    Args:
        folder: The directory that holds the patch's base.
        patch: A file from `Ledger.export`.
        keys: Public key files to trust in addition to the user's.

    Returns:
        The new record, or None if the directory is already the patch's result.

    Raises:
        FormatError: `patch` isn't a patch.
        IntegrityError: The patch is damaged or its key is untrusted.
        Refused: The directory is another base.
    """
    keys = tuple(keys)
    verified_patch = patches.Patch.read(patch, Keyring(resolve_path(folder)).list_trusted(keys))
    untracked = not Path(folder, LEDGER_DIRECTORY).exists()
    if untracked:
        listing = list_checkpoint(_resolve_target(folder)).keep_whole(verified_patch.list_whole_files())
        scanned = listing.require_trackable().scan()
        if verified_patch.is_applied(scanned[0], listing.read):
            return None
        _start_history(listing, "Start tracking", {"thin": True}, scanned)
    with SessionFactory(resolve_tracked_directory(folder), keys).open_write() as session:
        return patches.apply_patch(session, verified_patch, scanned=untracked)


def clone(
    url: StrPath,
    folder: StrPath,
    *,
    rev: Revision = None,
    facts: bool = False,
    keys: Iterable[StrPath] = (),
    head: StrPath | None = None,
    accept: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Ledger:
    """Make a tracked directory from a remote or a bundle. A repeated call resumes an interrupted one.

    Args:
        url: A path or an fsspec URL.
        folder: An absent or empty directory. It appears only when every signature and digest has been checked.
        rev: End the history at this revision, and fetch only the objects that it needs.
        facts: Fetch the private attachments too, such as the facts' text.
        keys: Public key files to trust in addition to the user's.
        head: A file from `ledger head`, which the remote must contain.
        accept: Clone even if the remote lacks a head that this machine saw there.
        storage_options: For the URL's file system, such as `endpoint_url` for S3.

    Returns:
        The new ledger.

    Raises:
        UsageError: There is no remote at `url`, `rev` is unknown, or `folder` isn't empty.
        IntegrityError: The remote is rolled back, damaged or untrusted.
        OSError: The transfer failed.
    """
    target, keys = resolve_path(folder), tuple(keys)
    require_outside_hub_cache(target)
    trusted = Keyring(target).list_trusted(keys)
    options = PullOptions(facts=facts, accept=accept, head=head, revision=rev, storage_options=storage_options)
    with _build_directory(target, resumable=True) as partial:
        result = clone_history(partial, url, trusted, options)
    for note in result.format_notes():
        logging.getLogger("ledger").warning(note)
    return Ledger(target, keys)


def _resolve_target(directory: StrPath) -> Path:
    target = resolve_path(directory)
    require_outside_hub_cache(target)
    Keyring(target).load_signing_key()  # A key that can't sign should stop us before a long copy does.
    return target


@contextmanager
def _build_directory(target: Path, *, resumable: bool = False) -> Iterator[Path]:
    """A ledger is built under another name, and its remembered head moves with it."""
    with create_directory(target, resumable=resumable) as partial:
        try:
            yield partial
            head = read_remembered_head(partial)
        finally:
            forget_head(partial)
        forget_head(target)
    if head is not None:
        remember_head(target, head)
    StatCache(partial).move_to(target)


def _start_history(
    listing: CheckpointListing, message: str, details: Json, scanned: tuple[State, dict[str, Content]] | None = None
) -> Record:
    directory = listing.directory
    is_new, gitignore = not (directory / LEDGER_DIRECTORY).exists(), read_gitignore(directory)
    with SessionFactory(directory).open_write(new=True) as session:
        if not session.is_new:
            raise UsageError(f"{directory} is tracked already: `ledger commit` records a change")
        try:
            state, contents = scanned or StatCache(directory).scan_listing(listing)
            forget_head(directory)
            plan = CommitPlan(INIT, message, state, details, contents=contents, working=state, thin=details["thin"])
            return commit_plan(session, plan)
        except BaseException:
            if is_new:
                shutil.rmtree(directory / LEDGER_DIRECTORY, ignore_errors=True)
                with suppress(OSError):
                    if gitignore is None:
                        (directory / GITIGNORE).unlink()
                    else:
                        (directory / GITIGNORE).write_bytes(gitignore)
            raise
