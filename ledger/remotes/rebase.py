"""Signs local records again on top of a remote's, when both sides have moved since the fork. It writes nothing.

1. The local changes that are in force are applied to the remote's head. Each must find the bytes that it replaced.
2. A tag, a trial, a scan and an undone change all describe exact weights, which rule 1 doesn't reproduce. The local
   records up to the last of those are first replayed unchanged, between a rollback to the fork and one to the remote's
   head. The second rollback keeps the remote's changes in force.
3. Revision numbers and record digests are translated in tags, rollbacks, prunes, certificates,
   derivations and details.
"""

import json
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from copy import deepcopy
from datetime import UTC, datetime
from itertools import takewhile

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from ledger.core.certificates import build_copy_certificate
from ledger.core.chain import RecordRow, get_rollback_target, read_record
from ledger.core.changes import Changed, format_label
from ledger.core.derivations import find_derivation, iter_leaves
from ledger.core.numerics.drift import measure_drift
from ledger.core.pruning import find_pruned_revisions, get_prune_targets
from ledger.core.records import ENDORSE, PRUNE, RESTORE, ROLLBACK, TAG, Record
from ledger.core.segments import Difference, Json, Tensor, split_moves
from ledger.core.signed import SignedDocument
from ledger.core.state import State
from ledger.errors import Refused
from ledger.signing.keys import get_author
from ledger.storage.history import History, check_tag_name
from ledger.utils.text import format_count, join_messages


class OverlapError(Refused):
    """Both sides changed the same tensors, files or tags, which `names` lists."""

    def __init__(self, names: Sequence[str], advice: str) -> None:
        super().__init__(f"both sides changed {format_count(len(names), 'item')}: {join_messages(names, 10)}. {advice}")
        self.names = list(names)


def _get_origin(record: Record) -> Json:
    """Identifies the first signed form of `record`."""
    return record.rebased_from or {"digest": record.digest, "number": record.number, "key": record.key}


def _serialize_changes(differences: Iterable[Difference], revision: int) -> Json:
    """The `tensors` and `files` of a record that takes its new bytes from `revision`."""
    changes = [
        Changed(**vars(difference), certificate=build_copy_certificate(difference.after, revision))
        if isinstance(difference.after, Tensor)
        else Changed(**vars(difference), drift=measure_drift(difference, None, None))
        for difference in differences
    ]
    return _split_changes(changes)


def _split_changes(changes: Sequence[Changed]) -> Json:
    return {
        "tensors": [change.to_json() for change in changes if change.name is not None],
        "files": [change.to_json() for change in changes if change.name is None],
    }


class Rebase:
    def __init__(
        self, history: History, incoming: Sequence[Record], remote_state: State, signer: Ed25519PrivateKey
    ) -> None:
        """`incoming` are the remote's records after the fork, and lead to `remote_state`."""
        self._history, self._incoming, self._signer = history, incoming, signer
        self._fork = incoming[0].number - 1
        self._fork_state = history.get_state(self._fork)
        self.local = [*takewhile(lambda record: record.number > self._fork, history.iter_records())][::-1]
        self.records: list[Record] = []
        self.remote_state = self.state = remote_state
        self.new_numbers: dict[int, int] = {}
        self._exact: dict[int, int] = {}
        """For a local revision, a new one with the same state."""
        self._copies: dict[int, list[int]] = defaultdict(list)
        """For a local revision, every new one that stands for it."""
        self._digests: dict[str, str] = {}
        # Someone else may have rebased a local record already, after pulling it from a bundle or another remote.
        origins = {_get_origin(record).get("digest"): record.number for record in incoming}
        for record in self.local:
            if (number := origins.get(_get_origin(record).get("digest"))) is not None:
                self._copies[record.number].append(number)
        self._pending = [record for record in self.local if record.number not in self._copies]

    @property
    def _head(self) -> Record:
        return (self.records or self._incoming)[-1]

    def sign_records(self, renamed_tags: Mapping[str, str]) -> None:
        """Fill `records` and `state`. Raises Refused if the two sides can't be combined."""
        self._require_supported()
        self._require_distinct_tags(renamed_tags)
        if self.state.digest == self._fork_state.digest:
            self._replay_exactly(self.local if self._pending else [])
            in_force: Container[int] = ()
        else:
            self._keep_exact_revisions()
            in_force = self._apply_shared_rollback()
        changes = [record for record in self._pending if record.number in in_force]
        self._require_no_overlap(map(self._list_remaining_changes, changes))
        for record in self._pending:
            if record.kind == TAG:
                self._copy_tag(record, renamed_tags)
            elif record.number in in_force or record.kind == RESTORE:
                self._copy_record(record)
        for record in self._pending:  # Last, when every tag is known.
            if record.is_prune:
                self._copy_prune(record)

    def _require_supported(self) -> None:
        advice = "Clone the remote into a new directory, and bring the local work there with `ledger commit --from`"
        for record in self._pending:
            # A new signature would vouch for a revoked key's record, or endorse the remote's records unseen.
            if record.revoked or record.kind == ENDORSE or (record.kind == PRUNE and not record.is_prune):
                raise Refused(f"record {record.number} ({record.kind}) can't be signed again in a rebase. {advice}")
            if record.is_revert and len(self._pending) < len(self.local):
                raise Refused(f"record {record.number} may undo a record that the remote has since taken. {advice}")

    def _require_distinct_tags(self, renamed_tags: Mapping[str, str]) -> None:
        states = {record.number: record.state for record in self._incoming}
        remote = {r.details["name"]: r.details["revision"] for r in self._incoming if r.kind == TAG}
        local = {
            renamed_tags.get(r.details["name"], r.details["name"]): self._history.get_record(r.details["revision"])
            for r in self._pending
            if r.kind == TAG
        }
        for name in renamed_tags.values():
            check_tag_name(name)
        names = [name for name in renamed_tags.values() if name in self._history.get_tags()]
        for name in local.keys() & remote.keys():
            if local[name].state != (states.get(remote[name]) or self._history.get_record(remote[name]).state):
                names.append(name)
        if names:
            raise OverlapError([f"tag {name}" for name in sorted(names)], "Pull with --rename-tag NAME NEW_NAME")

    def _require_no_overlap(self, steps: Iterable[Iterable[Difference]]) -> None:
        first = {part.location: part for step in reversed(list(steps)) for part in split_moves(step)}
        if parts := [part for part in first.values() if self.state.get_segment(*part.location) != part.before]:
            raise OverlapError(
                sorted(map(format_label, parts)),
                f"To take the remote's, run `ledger rollback --to {self._fork}` and pull again: the local revisions "
                "stay in the history, to merge or redo",
            )

    def _list_remaining_changes(self, record: Record) -> list[Changed]:
        """Any change to the weights removes their second copies, so the remote's records may have done that part."""
        copies = record.details.get("removed_copies")
        absent = [path for path in copies if str(path) not in self.state.files] if isinstance(copies, list) else []
        return [change for change in record.changes if change.after or change.file not in absent]

    def _find_state_source(self, number: int) -> int:
        """The local record that gave revision `number` its state, or the fork."""
        while number > self._fork and not self._history.get_record(number).has_changes:
            number -= 1
        return number

    def _keep_exact_revisions(self) -> None:
        """Rule 2."""
        pinned = [self._find_state_source(r.details["revision"]) for r in self._pending if r.kind == TAG]
        pinned += [r.number for r in self._pending if r.is_revert or not (r.has_changes or _is_bookkeeping(r))]
        if records := self.local[: max([self._fork, *pinned]) - self._fork]:
            head, state = self._head, self.state
            self._roll_back(self._fork, self._fork_state, f"Return to revision {self._fork} to keep local revisions")
            self._copies[self._fork].append(self._head.number)
            self._replay_exactly(records)
            self._roll_back(head.number, state, f"Return to the remote's head, revision {head.number}")

    def _replay_exactly(self, records: Iterable[Record]) -> None:
        for record in records:
            if not _is_bookkeeping(record):
                self._copy_record(record)
            self._exact[record.number] = self._head.number

    def _apply_shared_rollback(self) -> set[int]:
        """Revert any shared change that a local rollback undid. Returns the numbers of the local changes in force."""
        in_force = set()
        for base in self._history.iter_lineage():
            if base.number <= self._fork:
                break
            in_force.add(base.number)
        rollback = next((record for record in reversed(self._pending) if record.is_revert), None)
        if rollback and (differences := self._fork_state.differences(self._history.get_state(base.number))):
            self._require_no_overlap([differences])
            fields = {"kind": "revert", "details": {"to": base.number}} | _serialize_changes(differences, base.number)
            self._add_copy(rollback, json.loads(rollback.signed.body) | fields, differences)
        return in_force

    def _roll_back(self, number: int, state: State, message: str) -> None:
        differences = self.state.differences(state)
        fields = {"kind": ROLLBACK, "message": message, "details": {"to": number}, "attachments": {}}
        stamp = {"time": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"), "author": get_author()}
        self._add_record(fields | stamp | _serialize_changes(differences, number), differences)

    def _copy_record(self, record: Record) -> None:
        fields, changes = json.loads(record.signed.body), self._list_remaining_changes(record)
        if len(changes) < len(record.changes):
            fields |= deepcopy(_split_changes(changes))  # The sources are translated in place below.
            fields["details"]["removed_copies"] = [p for p in record.details["removed_copies"] if p in self.state.files]
        for name, value in record.details.items():  # A trial's records name each other by digest.
            fields["details"][name] = self._digests.get(value, value) if isinstance(value, str) else value
        if record.is_revert:
            target = get_rollback_target(record)
            fields["details"]["to"] = self._exact.get(target, target)
        for change in fields["tensors"]:
            sources = [part["source"] for part in change["provenance"].get("certificate", {}).get("parts", ())]
            if find_derivation(record, change["name"]):
                sources += iter_leaves(fields["details"]["made"][change["name"]])
            for source in sources:
                if source.get("revision", 0) > self._fork:
                    source["revision"] = self._translate_source(source)
        self._add_copy(record, fields, changes)

    def _translate_source(self, source: Json) -> int:
        """A revision of the new history that holds the source of a certificate or a derivation."""
        tensor, number = Tensor.from_json(source["file"], source["name"], source), source["revision"]
        if self._fork_state.get_segment(tensor.file, tensor.name) == tensor:
            return self._fork
        number = self._find_state_source(number)
        return self._exact[number] if number in self._exact else self._copies[number][-1]

    def _copy_tag(self, record: Record, renamed_tags: Mapping[str, str]) -> None:
        name, target = renamed_tags.get(record.details["name"], record.details["name"]), record.details["revision"]
        target = target if target in self._exact else self._find_state_source(target)
        number = self._exact.get(target, target)
        if number in find_pruned_revisions(self._incoming):  # A revision that isn't pruned must hold those weights.
            head, state = self._head, self.state
            self._roll_back(number, self._history.get_state(number), f"Keep the pruned revision {number} for a tag")
            number = self._head.number
            self._roll_back(head.number, state, f"Return to revision {head.number}")
        fields = {"message": f"Tag revision {number} as {name}", "details": {"name": name, "revision": number}}
        self._add_copy(record, json.loads(record.signed.body) | fields, ())

    def _copy_prune(self, record: Record) -> None:
        tagged = {other.details["revision"] for other in (*self._incoming, *self.records) if other.kind == TAG}
        targets = get_prune_targets(record)
        numbers = {n for n in targets if n <= self._fork} | {copy for n in targets for copy in self._copies[n]}
        details = record.details | {"revisions": sorted(numbers - tagged)}
        self._add_copy(record, json.loads(record.signed.body) | {"details": details}, ())

    def _add_copy(self, original: Record, fields: Json, differences: Iterable[Difference]) -> None:
        self._add_record(fields | {"rebased_from": _get_origin(original)}, differences)
        self._copies[original.number].append(self._head.number)
        self.new_numbers[original.number], self._digests[original.digest] = self._head.number, self._head.digest

    def _add_record(self, fields: Json, differences: Iterable[Difference]) -> None:
        head, self.state = self._head, self.state.apply(differences)
        link = {"number": head.number + 1, "previous": head.digest, "state_before": head.state}
        signed = SignedDocument.sign("record", fields | link | {"state": self.state.digest}, self._signer)
        self.records.append(read_record(RecordRow(head.number + 1, signed.digest, signed), ()))


def _is_bookkeeping(record: Record) -> bool:
    """Whether `record` neither changes the weights nor describes them."""
    return record.kind in (TAG, RESTORE) or record.is_prune
