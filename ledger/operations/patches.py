"""Signed patches, which carry the difference between two revisions to another machine.

A patch is a line of magic, a signed manifest on one line, and the objects that the manifest lists, back to back.
"""

import itertools
from collections.abc import Collection, Container, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from ledger.core.paths import is_git_file
from ledger.core.records import Record
from ledger.core.segments import Blob, Difference, Json, Location, Tensor, split_moves
from ledger.core.signed import SignedDocument
from ledger.core.state import State, compute_state_digest
from ledger.errors import FormatError, IntegrityError, Refused, UsageError
from ledger.formats.checkpoint import check_loadable
from ledger.formats.loader_rules import WEIGHTS_NAME, FileReader, LoaderRules
from ledger.formats.registry import find_format
from ledger.formats.weight_copies import has_copy_name
from ledger.operations.revisions import require_clean
from ledger.storage.history import Revision
from ledger.storage.objects.codecs import (
    EncodedObject,
    Factors,
    encode_delta,
    encode_planes,
    encode_updates,
    predict_content,
)
from ledger.storage.objects.object_store import are_worth_storing
from ledger.storage.resolver import ContentResolver
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from ledger.transaction.session import Session
from ledger.utils.content import Buffer, Bytes, FileRange, Spool, get_file_range
from ledger.utils.documents import decode_json
from ledger.utils.durable import write_file
from ledger.utils.paths import StrPath, require_outside

MAGIC = b"weightledger patch\n"
MAX_MANIFEST_SIZE = 1 << 28

_ObjectEntry = TypedDict("_ObjectEntry", {"for": str, "size": int, "sha256": str})
_Manifest = TypedDict(
    "_Manifest",
    {
        "state_before": str,
        "state": str,
        "base": dict[str, str],
        "ledger": str,
        "from": int,
        "to": int,
        "changes": list[Json],
        "objects": list[_ObjectEntry],
    },
)


def export_patch(session: Session, output: StrPath, base: Revision, target: Revision) -> Json:
    path, history = require_outside(session.directory, output), session.history
    last = history.get_record(target)
    first = history.get_record(history.find_revision_before_change(last) if base is None else base)
    with session.explain_pruned(last.number, first.number):
        return _write_patch(session, path, first, last)


def _write_patch(session: Session, path: Path, first: Record, last: Record) -> Json:
    history, resolver = session.history, session.resolver
    before, after = history.get_state(first.number), history.get_state(last.number)
    differences = before.differences(after)
    if not differences:
        raise UsageError(f"revisions {first.number} and {last.number} are the same: there is nothing to export")
    # The recipient is sure to have only the files that must match.
    required = _select_required(before.files, resolver.get_loader_rules(before))
    signer, known = (
        session.keyring.load_signing_key(),
        {p.sha256 for name in required for p in before.files[name].segments},
    )
    with closing(Spool(path.parent if path.parent.is_dir() else session.directory)) as spool:
        objects, ranges = [], []
        for difference in differences:
            if difference.after and difference.after.sha256 not in known:
                known.add(difference.after.sha256)
                chunks = [spool.add(Bytes(chunk)) for chunk in _encode_difference(resolver, difference)]
                ranges.append(chunks[0].get_range(0, sum(chunk.size for chunk in chunks)))
                objects.append(
                    {"for": difference.after.sha256, "size": ranges[-1].size, "sha256": ranges[-1].compute_digest()}
                )
        manifest = {
            "state_before": before.digest,
            "state": after.digest,
            "base": {name: file.digest for name, file in before.files.items()},
            "ledger": history.first,
            "from": first.number,
            "to": last.number,
            "changes": [difference.to_json() for difference in differences],
            "objects": objects,
        }
        head = [MAGIC, SignedDocument.sign("patch", manifest, signer).to_text()]
        write_file(path, itertools.chain(head, *(part.iter_blocks() for part in ranges)))
    return {"path": str(path), "from": first.number, "to": last.number, "bytes": path.stat().st_size}


def _encode_difference(resolver: ContentResolver, difference: Difference) -> Iterator[Buffer]:
    before, after = difference.before, difference.after
    assert after is not None
    if not (isinstance(before, Tensor) and isinstance(after, Tensor) and before.value[:2] == after.value[:2]):
        return encode_planes(after, resolver.require_verified(after))
    steps, is_exact = resolver.store.find_updates(before, after)
    if not are_worth_storing(steps, after):
        steps = []
    elif is_exact:
        return encode_updates(before, steps)
    base = resolver.require_verified(before)
    prediction = predict_content(base, after.dtype, after.shape, steps) if steps else base
    return encode_delta(after, resolver.require_verified(after), before.sha256, prediction, steps)


@dataclass(frozen=True)
class Patch:
    """A patch whose signature and objects have been checked."""

    digest: str
    fields: Json
    changes: list[Difference]
    objects: dict[str, EncodedObject]

    @classmethod
    def read(cls, path: StrPath, trusted: Container[str]) -> "Patch":
        try:
            with open(path, "rb") as file:
                line = file.readline(MAX_MANIFEST_SIZE) if file.read(len(MAGIC)) == MAGIC else b""
        except OSError as error:
            raise UsageError(f"can't read the patch {path}: {error.strerror}") from None
        if not line:
            raise FormatError(f"{path} isn't a weightledger patch")
        signed = SignedDocument.from_text(line, f"the manifest of {path}")
        fields = signed.verify_trusted("patch", f"the patch {path}", trusted)
        try:
            decode_json(signed.body, _Manifest)
            changes = [Difference.from_json(change) for change in fields["changes"]]
        except (ValueError, LookupError, TypeError) as error:
            raise FormatError(f"the manifest of {path} is malformed: {error!r}") from None
        objects = _parse_objects(get_file_range(Path(path)), len(MAGIC) + len(line), fields["objects"])
        return cls(signed.digest, fields, changes, objects)

    def list_whole_files(self) -> list[str]:
        """The changed files that the patch's history holds as single blobs."""
        return [c.file for c in self.changes if isinstance(side := c.before or c.after, Blob) and not side.is_header]

    def is_applied(self, state: State, read: FileReader) -> bool:
        """True for the patch's result and False for its base. Any other state is refused."""
        return not self.select_changes(state, read)

    def select_changes(self, state: State, read: FileReader) -> list[Difference]:
        """The changes to make to `state`, whose files `read` returns. Empty if it is the patch's result already.

        What a loader reads must be as in the base. A change to another file is skipped unless that file is too.

        Raises:
            Refused: `state` is neither the base nor the result.
        """
        if state.digest == self.fields["state"]:
            return []
        if state.digest == self.fields["state_before"]:
            return self.changes
        base, rules = self.fields["base"], LoaderRules(state.files, read)
        parts = list(split_moves(self.changes))
        required = _select_required({*base, *state.files}, rules)
        required |= {part.file for part in parts if part.name is not None and not has_copy_name(part.file)}

        def find_differing(candidate: State) -> set[str]:
            digests = {path: file.digest for path, file in candidate.files.items()}
            return {path for path in base.keys() | digests.keys() if base.get(path) != digests.get(path)}

        differing = find_differing(state)
        unfinished = {part.file for part in parts if state.get_segment(*part.location) != part.after}
        if not differing & required:
            skipped = differing | {part.file for part in parts if is_git_file(part.file)}
            if selected := [c for c in self.changes if skipped.isdisjoint(part.file for part in c.split_move())]:
                return selected
            if not unfinished:
                return []
        elif not unfinished & required:
            undone = state.apply(part.invert() for part in parts if part.file not in unfinished)
            if not find_differing(undone) & required:
                return []
        names = sorted(differing & required or unfinished)
        raise Refused(f"the patch is for another base, which differs from this directory in {', '.join(names)}")


def _select_required(paths: Collection[str], rules: LoaderRules) -> set[str]:
    """Those of `paths` that decide what loads. A second copy of the weights doesn't."""
    loaded = {path for directory in rules.components for path in rules.list_weight_files(directory)}
    # The base's model.safetensors is what it loads, even if it is absent here.
    loaded_or_preferred = {*loaded, *map(rules.find_entry, rules.components), WEIGHTS_NAME}
    required = set()
    for path in paths:
        is_copy = any(has_copy_name(path, directory) for directory in rules.components) and bool(loaded)
        if path in loaded_or_preferred or (rules.is_read(path) and not is_copy):
            required.add(path)
    return required if loaded else required | {path for path in paths if find_format(path)}


def _parse_objects(file: FileRange, offset: int, listed: list[Json]) -> dict[str, EncodedObject]:
    if offset + sum(entry["size"] for entry in listed) != file.size or any(entry["size"] < 0 for entry in listed):
        raise IntegrityError(f"the patch {file.file} was truncated or extended")
    objects = {}
    for entry in listed:
        part, offset = file.get_range(offset, entry["size"]), offset + entry["size"]
        if part.compute_digest() != entry["sha256"]:
            raise IntegrityError(f"the patch {file.file} was altered: an object isn't the one that was signed")
        objects[entry["for"]] = EncodedObject.parse(part, str(file.file))
    return objects


def _compute_result_digest(patch: Patch, after: State) -> str:
    """The digest of the state that the exporter has, where `after` may differ from it in files that didn't change."""
    touched = {part.file for part in split_moves(patch.changes)}
    digests = {path: digest for path, digest in patch.fields["base"].items() if path not in touched}
    return compute_state_digest(digests | {path: after.files[path].digest for path in touched & after.files.keys()})


def apply_patch(session: Session, patch: Patch, *, scanned: bool = False) -> Record | None:
    resolver = ContentResolver(session.directory, session.state)
    changes = patch.select_changes(session.state, lambda path: resolver.read_file(session.state, path))
    if not scanned:
        require_clean(session.directory, session.state)
    if not changes:
        return None
    after = session.state.apply(changes)
    details = {"patch": patch.digest} | {name: patch.fields[name] for name in ("ledger", "from", "to", "key")}
    if len(changes) < len(patch.changes):
        details["skipped"] = sorted({change.file for change in patch.changes} - {change.file for change in changes})
    elif _compute_result_digest(patch, after) != patch.fields["state"]:
        raise IntegrityError("the patch's changes don't lead to the state that it names")
    updates: dict[Location, tuple[Factors, ...]] = {}
    hints: dict[Location, tuple[Factors, ...]] = {}
    with closing(Spool(resolver.store.root)) as spool:
        for change in changes:
            segment = change.after
            if (
                not segment
                or resolver.get_supplied(segment.sha256)
                or not (encoded := patch.objects.get(segment.sha256))
            ):
                continue
            content = encoded.decode(
                resolver.require_verified(change.before) if encoded.base and change.before else None
            )
            if content.size != segment.size or (spooled := spool.add(content)).compute_digest() != segment.sha256:
                raise IntegrityError(f"the patch doesn't give {segment} the digest that it names")
            resolver.supply(segment.sha256, spooled)
            if isinstance(segment, Tensor) and encoded.is_update_of(segment):
                (updates if encoded.description["codec"] == "updates" else hints)[change.location] = tuple(
                    encoded.list_factors()
                )
        check_loadable(after.files, lambda path: resolver.read_file(after, path))
        message, contents = f"Apply patch {patch.digest[:12]}", resolver.copy_supplied()
        plan = CommitPlan("apply", message, after, details, contents=contents, updates=updates, hints=hints)
        return commit_plan(session, plan)
