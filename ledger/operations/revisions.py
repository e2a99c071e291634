"""The writing operations that need no Change. Each plans under the lock, so that writers queue and none is stale."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ledger.core.certificates import build_copy_certificate
from ledger.core.chain import Finding, check_chain
from ledger.core.paths import is_trackable
from ledger.core.records import ENDORSE, RESTORE, ROLLBACK, TAG, Record
from ledger.core.segments import Blob, Json, Location, Tensor
from ledger.core.state import File, State
from ledger.errors import IntegrityError, Refused, StaleHead, UsageError
from ledger.formats.checkpoint import list_checkpoint
from ledger.operations.status import find_unrecorded_changes, warn_of_unrecorded_changes
from ledger.operations.verification import compare_states, summarize_findings
from ledger.storage.history import Revision, check_tag_name
from ledger.storage.layout import DATABASE, UNRECORDED_HINT
from ledger.storage.stat_cache import StatCache
from ledger.storage.working_tree import list_for_restore, reconcile_state
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from ledger.transaction.revision_checks import require_bound_base
from ledger.transaction.session import Session
from ledger.utils.content import Content


def require_clean(directory: Path, recorded: State) -> None:
    """Hash the whole directory, and refuse unless it holds the recorded state."""
    listing = list_checkpoint(directory).match_recorded(recorded)
    working = StatCache(directory).scan_listing(listing)[0]
    _refuse_unrecorded_changes(
        compare_states(recorded, reconcile_state(directory, recorded, working), listing.problems)
    )


def require_recorded(session: Session) -> None:
    """Refuse if `status` lists anything. The write path still hashes whatever it overwrites."""
    _refuse_unrecorded_changes(find_unrecorded_changes(session.directory, session.state))


def _refuse_unrecorded_changes(findings: list[Finding]) -> None:
    if findings:
        raise IntegrityError(f"the directory has unrecorded changes: {summarize_findings(findings)}. {UNRECORDED_HINT}")


def roll_back(session: Session, to: Revision, message: str | None) -> Record | None:
    history = session.history
    history.get_record(0)  # Success must mean that `verify` would pass, so every record is checked.
    if to is None:
        newest = next(history.iter_lineage())
        if newest.number == 0:
            raise Refused("there is nothing to roll back: the directory is as it was when tracking began")
        target, default = next(history.iter_lineage(newest.number - 1)), f"Undo record {newest.number}"
    else:
        target = history.get_record(to)
        default = f"Roll back to revision {target.number}"
    after = history.get_state(target.number)
    with session.explain_pruned(target.number):
        require_bound_base(session.directory, session.resolver, after, target.number)
        if target.state == history.head.state:
            require_clean(session.directory, session.state)
            return None
        require_recorded(session)
        certificates = _certify_revert(session.state, after, target.number)
        plan = CommitPlan(ROLLBACK, message or default, after, {"to": target.number}, certificates=certificates)
        return commit_plan(session, plan)


def _certify_revert(before: State, after: State, revision: int) -> dict[Location, Json]:
    differences = before.differences(after)
    return {
        difference.location: build_copy_certificate(difference.after, revision)
        for difference in differences
        if isinstance(difference.after, Tensor)
    }


def endorse_revision(session: Session, revision: Revision, message: str | None) -> Record | None:
    history = session.history
    chain = check_chain(session.database.iter_rows(), history.signers)
    if chain.findings:
        raise IntegrityError(f"can't endorse a damaged history: {summarize_findings(chain.findings)}")
    target, assessment = history.get_record(revision), history.assessment
    if not assessment.uncovered and target.number not in assessment.unvouched_revisions:
        if history.head.is_endorsement and history.head.details["to"] == target.number:
            require_clean(session.directory, session.state)
            return None
        raise UsageError(
            "there is nothing to endorse, as every record is trusted or endorsed: run `ledger key revoke` first"
        )
    history.allows_unvouched = True
    after = history.get_state(target.number)
    details = {"to": target.number, "keys": sorted({record.key for record in history.iter_records() if record.revoked})}
    # A leaked key's holder may have withheld the bytes of their revisions, which must not block this.
    plan = CommitPlan(ENDORSE, message or f"Endorse revision {target.number}", after, details, irreversible=True)
    plan = replace(plan, certificates=_certify_revert(session.state, after, target.number))
    # `restore` refuses until the history is endorsed, so unrecorded changes are moved aside here.
    working, contents, findings = _scan_for_repair(session)
    if findings:
        plan = replace(plan, working=working, contents=contents, salvage=True)
    with session.explain_pruned(target.number):
        return commit_plan(session, plan)


def _scan_for_repair(session: Session) -> tuple[State, dict[str, Content], list[Finding]]:
    """The working state, where its bytes are, and how it differs from the head."""
    listing = list_for_restore(session.resolver).match_recorded(session.state)
    working, contents = StatCache(session.directory).scan_listing(listing)
    working = reconcile_state(session.directory, session.state, working)
    if untrackable := [path for path in listing.problems if not is_trackable(path)]:
        raise Refused(f"rename or remove {', '.join(map(ascii, untrackable))} first: the ledger can't record that name")
    findings = compare_states(session.state, working, listing.problems)
    return State([*working.files.values(), *_create_placeholders(listing.problems)]), contents, findings


def restore_files(session: Session) -> Record | None:
    repaired = [DATABASE] if _repair_files_table(session) else []
    working, contents, findings = _scan_for_repair(session)
    if not findings and not repaired:
        return None
    details = {"files": sorted({str(finding.file) for finding in findings}) + repaired}
    message = "Repair the working files"
    return commit_plan(
        session, CommitPlan(RESTORE, message, session.state, details, contents=contents, working=working, salvage=True)
    )


def _repair_files_table(session: Session) -> bool:
    """The table only repeats what the signed records say, so it can be made again from them."""
    try:
        session.database.read_state(session.history.head.state)
    except IntegrityError:
        chain = check_chain(session.database.iter_rows(), session.history.signers)
        if chain.findings or chain.state is None:
            raise IntegrityError(summarize_findings(chain.findings)) from None
        session.database.replace_files(chain.state)
        return True
    return False


def _create_placeholders(paths: Iterable[str]) -> Iterable[File]:
    """Placeholders that differ from any recorded file, so that the write path moves these paths aside."""
    return [File.from_segments(Blob(path, 0, "", False), {}) for path in paths]


def tag_revision(session: Session, name: str, revision: Revision, move: bool) -> Record | None:
    check_tag_name(name)
    number, current = session.history.get_record(revision).number, session.history.get_tags().get(name)
    # A tag is itself a record, so a retry finds the head one past what it tagged, in the same state.
    if current is not None and (
        current == number or (revision is None and session.history.get_record(current).state == session.state.digest)
    ):
        return None
    if current is not None and not move:
        raise UsageError(f"the tag {name} names revision {current} already: pass --move to change that")
    if number in (pruned := session.history.get_pruned_revisions()):
        raise Refused(
            f"revision {number} was pruned by record {pruned[number]}, so a tag wouldn't keep its bytes. If they are "
            f"still here, run `ledger rollback --to {number}` and tag the new revision"
        )
    if session.history.get_record(number).state == session.state.digest:
        warn_of_unrecorded_changes(session, f"the tag {name}")
    return commit_plan(
        session, CommitPlan(TAG, f"Tag revision {number} as {name}", session.state, {"name": name, "revision": number})
    )


def require_own_changes(session: Session, since: Record, own_states: Sequence[str]) -> None:
    """Raise StaleHead unless every change after `since` led to one of `own_states`."""

    def is_later(record: Record) -> bool:
        return record.number > since.number

    changes = [record for record in takewhile(is_later, session.history.iter_records()) if record.has_changes]
    if foreign_states := Counter(record.state for record in changes) - Counter(own_states):
        foreign = next(record for record in changes if record.state in foreign_states)
        message = f"record {foreign.number} changed the directory meanwhile"
        if remaining := [
            record for record in takewhile(is_later, session.history.iter_lineage()) if record.state in own_states
        ]:
            message += (
                f", so record {remaining[-1].number} ({remaining[-1].message}) is still in force. "
                f"`ledger rollback --to {since.number}` undoes both"
            )
        raise StaleHead(message)
