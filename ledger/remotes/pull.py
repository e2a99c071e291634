"""`pull` and `clone`: verify a remote's records, fetch and verify their objects, and only then change the directory."""

import shutil
import tempfile
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from ledger.core.chain import RecordRow, check_chain
from ledger.core.paths import LEDGER_DIRECTORY, is_git_file
from ledger.core.pruning import find_pruned_digests, find_pruned_revisions
from ledger.core.records import TAG, Record
from ledger.core.segments import Segment
from ledger.core.state import State
from ledger.core.trials import parse_trials
from ledger.errors import FormatError, IntegrityError, Refused, UsageError
from ledger.formats.checkpoint import check_loadable
from ledger.formats.weight_copies import drop_stale_copies
from ledger.operations.status import find_unrecorded_changes
from ledger.operations.verification import summarize_findings
from ledger.remotes.download import Downloader
from ledger.remotes.known_heads import KnownHeads, describe_mismatch
from ledger.remotes.manifests import RemoteIndex, read_index
from ledger.remotes.rebase import Rebase
from ledger.remotes.results import PullResult
from ledger.remotes.transport import StorageOptions, open_transport
from ledger.signing.heads import forget_head, read_signed_head
from ledger.storage.database import Database
from ledger.storage.history import History, Revision
from ledger.storage.layout import DATABASE, RECORDS, UNRECORDED_HINT, WORK, locate_store
from ledger.storage.resolver import ContentResolver
from ledger.storage.store_setup import require_unlinked_store
from ledger.storage.withheld import read_withheld_digests, write_withheld_digests
from ledger.transaction.session import Session, SessionFactory
from ledger.transaction.splice import splice_records
from ledger.utils.paths import StrPath


@dataclass(frozen=True)
class PullOptions:
    facts: bool = False
    all_revisions: bool = False
    accept: bool = False
    head: StrPath | None = None
    revision: Revision = None
    """For a clone: the history ends there, and only its objects are fetched."""
    renamed_tags: Mapping[str, str] = field(default_factory=dict)
    storage_options: StorageOptions = None


def clone_history(directory: Path, url: StrPath, trusted: Container[str], options: PullOptions) -> PullResult:
    """Fill `directory`, which is empty or holds an interrupted clone."""
    _clear_interrupted_clone(directory)
    with SessionFactory(directory).open_write(new=True) as session:
        try:
            return pull_history(session, url, trusted, options)
        except BaseException:
            if not session.resolver.store.list_digests():  # There is nothing to resume.
                shutil.rmtree(directory, ignore_errors=True)
            raise


def _clear_interrupted_clone(directory: Path) -> None:
    """Remove all that a killed clone left in `directory`, except the objects that it had verified."""
    require_unlinked_store(directory)
    store = locate_store(directory)
    entries = [path for path in directory.iterdir() if path.name != LEDGER_DIRECTORY]
    for path in (*entries, *directory.glob(f"{DATABASE}*"), store / RECORDS, store / WORK):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    forget_head(directory)


@dataclass(frozen=True)
class _PullPlan:
    records: Sequence[Record]
    """The whole history afterwards."""
    state: State
    incoming: Sequence[Record] = ()
    """The records that come from the remote."""
    segments: Mapping[str, Segment] = field(default_factory=dict)
    """What the remote's records name, by digest."""
    rebase: Rebase | None = None

    @property
    def added(self) -> list[Record]:
        return [*self.incoming, *(self.rebase.records if self.rebase else ())]


def pull_history(session: Session, url: StrPath, trusted: Container[str], options: PullOptions) -> PullResult:
    """Bring the directory of `session`, which is new for a clone, up to date with a remote."""
    local, store = [] if session.is_new else [*session.history.iter_records()][::-1], session.resolver.store
    with open_transport(url, options.storage_options) as transport:
        known_heads = KnownHeads(transport.url, accept=options.accept)
        index = read_index(transport)
        common_count = _check_listed_records(transport.url, index, local, known_heads)
        if options.head is not None and (problem := describe_mismatch(read_signed_head(options.head, trusted), index)):
            raise IntegrityError(f"the remote {transport.url} lacks the head in {options.head}: {problem}")
        with closing(Downloader(transport, index, store.root)) as downloader:
            incoming = downloader.read_records(common_count, trusted)
            remote, plan = [*local[:common_count], *incoming], _PullPlan(local, session.state)
            if incoming or options.all_revisions:
                state, segments = _verify_chain(remote, trusted, f"the remote {transport.url}")
                plan = _PullPlan(remote, state, incoming, segments) if incoming else replace(plan, segments=segments)
            known_heads.remember_head(remote[0].digest, remote[-1].number, remote[-1].digest)
            if options.revision is not None:
                plan = _truncate_plan(session, plan, trusted, options.revision)
            elif incoming and common_count < len(local):
                rebase = Rebase(session.history, incoming, plan.state, session.keyring.load_signing_key())
                rebase.sign_records(options.renamed_tags)
                plan = replace(plan, records=[*remote, *rebase.records], state=rebase.state, rebase=rebase)
            if local and plan.state.digest != session.state.digest:
                _require_no_unrecorded_changes(session)
            required = [d.after for d in session.state.differences(plan.state) if d.after and d.after.size]
            _require_listed(transport.url, index, session.resolver, required)
            retained = {segment.sha256: segment for segment in required}
            digests = [*retained, *_list_optional_digests(plan, trusted, options)]
            # A published copy has the head's bytes only in its files, and unlike a thin ledger must gain a copy.
            store_working = options.all_revisions and not plan.records[0].details.get("thin")
            unavailable = downloader.fetch_objects(
                session.resolver, digests, plan.segments, retained, store_working=store_working
            )
            _commit_pull(session, plan)
    return PullResult(
        url=transport.url,
        revision=plan.records[-1].number,
        head=plan.records[-1].digest,
        records=len(plan.incoming),
        objects=downloader.object_count,
        bytes=downloader.received_bytes,
        unavailable=len(unavailable),
        withheld=sum(d in index.objects and not store.contains(d) for d in _list_attachments(plan.records)),
        rebased=plan.rebase.new_numbers if plan.rebase else {},
        ahead=max(0, len(plan.records) - len(remote)),
    )


def _list_attachments(records: Iterable[Record]) -> set[str]:
    return {digest for record in records for digest in record.attachments.values()}


def _commit_pull(session: Session, plan: _PullPlan) -> None:
    if plan.rebase:
        _check_combination(session, plan.records, plan.rebase.remote_state, plan.state)
    store = session.resolver.store
    attachments = read_withheld_digests(store.root) | _list_attachments(plan.incoming)
    write_withheld_digests(store.root, {digest for digest in attachments if not store.contains(digest)})
    if plan.incoming:
        splice_records(session, plan.added, plan.state, plan.rebase.local if plan.rebase else ())


def _check_listed_records(url: str, index: RemoteIndex, local: Sequence[Record], known_heads: KnownHeads) -> int:
    """Refuse a remote that is rolled back, absent or of another ledger. Returns the count of common records."""
    if local or index.records:
        known_heads.require_no_rollback(local[0].digest if local else index.records[0].digest, index)
    if not index.records:
        raise UsageError(f"there is no history at {url}: check the URL, or create it with `ledger push`")
    common_count = index.count_common_records([record.digest for record in local])
    if local and not common_count:
        raise Refused(f"the remote {url} holds another ledger: its first record differs")
    return common_count


def _verify_chain(
    records: Iterable[Record], trusted: Container[str], description: str
) -> tuple[State, dict[str, Segment]]:
    """The state that `records` lead to, and every segment that they name, by digest."""
    segments: dict[str, Segment] = {}

    def collect_segments(record: Record) -> None:
        segments.update((change.after.sha256, change.after) for change in record.changes if change.after)

    rows = (RecordRow(record.number, record.digest, record.signed) for record in records)
    chain = check_chain(rows, trusted, collect_segments)
    if chain.findings or chain.state is None:
        raise IntegrityError(f"{description} doesn't verify: {summarize_findings(chain.findings)}")
    return chain.state, segments


def _truncate_plan(session: Session, plan: _PullPlan, trusted: Container[str], revision: Revision) -> _PullPlan:
    """End a clone's history at `revision`, or at its tag's record if only tags come between them."""
    with tempfile.TemporaryDirectory(dir=session.resolver.store.root) as scratch_directory:
        database = Database(Path(scratch_directory, "ledger.db"), "ro")
        database.create(plan.records, plan.state)
        number = History(database, trusted, None).get_record(revision).number
    tags = takewhile(lambda record: record.kind == TAG, plan.records[number + 1 :])
    last = max((record.number for record in tags if record.details["name"] == revision), default=number)
    records = plan.records[: last + 1]
    state, _ = _verify_chain(records, trusted, f"the history up to revision {number}")
    return _PullPlan(records, state, records, plan.segments)


def _require_no_unrecorded_changes(session: Session) -> None:
    if findings := find_unrecorded_changes(session.directory, session.state):
        raise IntegrityError(f"the directory has unrecorded changes: {summarize_findings(findings)}. {UNRECORDED_HINT}")


def _list_optional_digests(plan: _PullPlan, trusted: Container[str], options: PullOptions) -> list[str]:
    """What to fetch besides the new working files: the other new revisions that aren't pruned, and attachments."""
    digests = sorted(_list_attachments(plan.records)) if options.facts else []
    # A local prune may have dropped bytes that the remote's revisions still hold.
    is_complete = options.all_revisions or (plan.rebase and any(record.is_prune for record in plan.rebase.local))
    if options.revision is None and (selected := plan.records if is_complete else plan.added):
        pruned = find_pruned_digests(plan.records, find_pruned_revisions(r for r in plan.records if r.key in trusted))
        sides = (side for record in selected for change in record.changes for side in (change.before, change.after))
        digests += [side.sha256 for side in sides if side and side.size and side.sha256 not in pruned]
    return digests


def _require_listed(url: str, index: RemoteIndex, resolver: ContentResolver, required: Iterable[Segment]) -> None:
    """Refuse before the download if the new working files couldn't be built after it."""
    for segment in required:
        is_listed = segment.sha256 in index.objects or is_git_file(segment.file)
        if not is_listed and resolver.find_verified(segment) is None:
            raise IntegrityError(
                f"the remote {url} lacks {segment} with digest {segment.sha256[:12]}: it was pruned, or the remote is "
                "damaged, which a push from an intact copy repairs"
            )


def _check_combination(session: Session, records: Sequence[Record], remote_state: State, after: State) -> None:
    """Two sides that touch different files can still make a directory or a history that neither would have accepted."""
    resolver = session.resolver
    try:
        parse_trials(records)
        check_loadable(after.files, lambda path: resolver.read_file(after, path))
        for side in (session.state, remote_state):
            if stale := after.files.keys() - drop_stale_copies(side, after, resolver.get_loader_rules).files.keys():
                raise FormatError(f"{min(stale)} would be an outdated copy of the weights")
        if clashes := {str(parent) for path in after.files for parent in Path(path).parents} & after.files.keys():
            raise FormatError(f"{min(clashes)} would be both a file and a directory")
    except (FormatError, IntegrityError) as error:
        raise Refused(f"the local records can't go on top of the remote's: {error}") from None
