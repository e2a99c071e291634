"""`commit`: records what another tool did, in the directory or in another one."""

from collections.abc import Iterable, Mapping
from pathlib import PurePath

from ledger.core.paths import is_git_file
from ledger.core.records import Record
from ledger.core.segments import Json
from ledger.core.signed import encode_canonical
from ledger.core.state import State
from ledger.errors import Refused, UsageError
from ledger.formats.adapters import BASE_DETAIL
from ledger.formats.checkpoint import check_loadable, list_checkpoint, read_headers
from ledger.formats.directory_scan import list_files
from ledger.formats.ignore import IGNORE_FILE
from ledger.formats.loader_rules import LoaderRules
from ledger.operations.donors import Donor
from ledger.operations.revisions import require_recorded
from ledger.storage.resolver import ContentResolver
from ledger.storage.stat_cache import StatCache
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from ledger.transaction.revision_checks import is_recorded
from ledger.transaction.session import Session
from ledger.utils.content import Content
from ledger.utils.paths import StrPath, require_not_nested, resolve_path

_RESERVED_DETAILS = ("source", "removed_copies", BASE_DETAIL)


def commit_directory(
    session: Session,
    message: str,
    source: StrPath | None,
    irreversible: bool,
    details: Json | None = None,
    files: Iterable[StrPath] | None = None,
) -> Record | None:
    details = validate_details(details)
    if source is None or (source and resolve_path(source) == session.directory):
        if files is not None:
            raise UsageError("files selects from another directory: give that directory as source (--from)")
        listing = list_checkpoint(session.directory).match_recorded(session.state).require_trackable()
        state, contents = StatCache(session.directory).scan_listing(listing)
        if not is_recorded(session.resolver, state):
            plan = CommitPlan(
                "commit", message, state, details, contents=contents, working=state, irreversible=irreversible
            )
            return commit_plan(session, plan)
        return commit_plan(session, CommitPlan("commit", message, session.state, details)) if details else None
    donor = Donor(source)
    require_not_nested(donor.folder, session.directory)
    require_recorded(session)
    if files is None:
        donor.match_recorded(session.state)
        state, contents = build_source_state(session.resolver, donor), donor.contents
    else:
        state, contents = _overlay_files(session.resolver, donor, files)
    if state.digest == session.state.digest and not details:
        return None
    details["source"] = donor.name
    return commit_plan(session, CommitPlan("commit", message, state, details, contents=contents))


def validate_details(details: Json | None) -> Json:
    """Return a copy of `details`. Raises UsageError unless `Ledger.commit` would accept them."""
    if not isinstance(details, Mapping | None):
        raise UsageError(f"details must be a mapping from names to JSON values, got {type(details).__name__}")
    if reserved := [name for name in _RESERVED_DETAILS if name in (details or {})]:
        raise UsageError(f"details has the key {reserved[0]!r}, which the ledger sets itself: use another name")
    encode_canonical(copy := dict(details or {}))
    return copy


def build_source_state(resolver: ContentResolver, donor: Donor) -> State:
    """The state that `commit --from` records: the donor's files, with the directory's own ignore and git files.

    Raises:
        Refused: The donor is an adapter, and would replace a whole model.
    """
    _refuse_adapter(resolver, donor, LoaderRules(donor.files, donor.read_file))
    remaining = [file for path, file in resolver.state.files.items() if path == IGNORE_FILE or is_git_file(path)]
    return State([*donor.state.files.values(), *remaining])


def _refuse_adapter(resolver: ContentResolver, donor: Donor, rules: LoaderRules) -> None:
    if rules.is_adapter_only and not resolver.get_loader_rules(resolver.state).is_adapter_only:
        raise Refused(
            f"{donor.folder} holds only an adapter, which would replace the model's weights. Merge it with "
            f"`surgery merge {resolver.directory} --adapter {donor.folder}`, or save the result of PEFT's "
            "merge_and_unload() and commit that"
        )


def _overlay_files(
    resolver: ContentResolver, donor: Donor, files: Iterable[StrPath]
) -> tuple[State, dict[str, Content]]:
    """The head's state with the donor's `files` copied over it. New weights replace the old ones in any layout."""
    paths = [PurePath(path).as_posix() for path in ([files] if isinstance(files, str | PurePath) else files)]
    available = list_files(donor.folder)
    if missing := [path for path in paths if path not in available or path == IGNORE_FILE]:
        raise UsageError(f"{donor.folder} has no file {missing[0]} that can be committed: give paths relative to it")
    listing = read_headers(donor.folder, {path: available[path] for path in paths}).match_recorded(resolver.state)
    if listing.problems:
        listing.require_trackable()
    new_rules, old_rules = LoaderRules(listing.headers, listing.read), resolver.get_loader_rules(resolver.state)
    _refuse_adapter(resolver, donor, new_rules)
    superseded = {
        path
        for directory in old_rules.components
        if new_rules.find_entry(directory) in listing.headers
        for path in (old_rules.find_entry(directory), *old_rules.list_weight_files(directory))
    }
    selected, contents = listing.scan()
    state = State(
        [*(f for path, f in resolver.state.files.items() if path not in superseded), *selected.files.values()]
    )
    check_loadable(state.files, lambda path: listing.read(path) if path in paths else resolver.read_file(state, path))
    return state, contents
