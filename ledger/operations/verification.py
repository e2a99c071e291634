"""`verify`: the chain, the heads held elsewhere and every byte of the directory. It writes nothing."""

__lazy_modules__ = [
    "ledger.operations.deep_verification",
    "ledger.storage.objects.inventory",
    "ledger.transaction.revision_checks",
]

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ledger.core.chain import Finding, check_chain
from ledger.core.segments import Blob, Difference, Json, Tensor, split_moves
from ledger.core.state import State
from ledger.errors import IntegrityError
from ledger.formats.checkpoint import list_checkpoint
from ledger.formats.directory_scan import resolve_tracked_directory
from ledger.formats.registry import is_later_format
from ledger.operations.deep_verification import check_deep
from ledger.signing.heads import read_remembered_head, read_signed_head
from ledger.signing.keys import Keyring
from ledger.storage.database import Database
from ledger.storage.history import ACCEPT_HINT, History
from ledger.storage.layout import INTERRUPTED_MESSAGE
from ledger.storage.objects.inventory import StoreInventory
from ledger.storage.store_setup import is_store_exposed
from ledger.storage.working_tree import reconcile_state
from ledger.transaction.journal import is_interrupted
from ledger.transaction.lock import lock_directory
from ledger.transaction.revision_checks import check_external_inputs
from ledger.utils.notebook import Displayable
from ledger.utils.paths import StrPath
from ledger.utils.text import escape_text, format_count, format_ranges, format_size, join_messages

EXPOSED_STORE_WARNING = (
    "Git or an upload could take the store, with earlier weights and private text: `ledger recover` guards it again."
)


@dataclass
class Report(Displayable):
    """What `verify` found. It is true when there is no finding."""

    findings: list[Finding] = field(default_factory=list)
    records: int = 0
    head: str | None = None
    files: int = 0
    tensors: int = 0
    bytes: int = 0
    signers: list[str] = field(default_factory=list)
    heads_compared: list[str] = field(default_factory=list)
    """`remembered` and `given`. With neither, a truncated history can't be detected."""
    deep: Json | None = None
    unchecked: list[str] = field(default_factory=list)
    """What a loader reads or the history records, and this run couldn't check."""
    signer_names: dict[str, str] = field(default_factory=dict)
    """The names that the user gave to any of the `signers`."""
    endorsed_keys: list[str] = field(default_factory=list)
    """The untrusted or revoked `signers` whose records an endorsement covers."""
    has_store: bool = True
    unrestorable_revision: int | None = None
    """The newest unpruned revision with bytes that neither the store nor the working files list."""
    pruned_revisions: list[int] = field(default_factory=list)
    """The revisions whose bytes a signed record dropped."""
    store_exposed: bool = False
    """Whether git or an upload could take the store, until the next writing command."""

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "\n".join(map(escape_text, format_report(self)))

    def to_json(self) -> Json:
        return {"ok": self.ok} | asdict(self)

    def require(self) -> "Report":
        """Return this report if it has no finding, or else raise IntegrityError."""
        if self.findings:
            raise IntegrityError("the directory doesn't verify: " + summarize_findings(self.findings))
        return self


def summarize_findings(findings: Sequence[Finding]) -> str:
    return join_messages([finding.message for finding in findings], 3)


def verify(
    folder: StrPath = ".",
    *,
    keys: Iterable[StrPath] = (),
    head: StrPath | None = None,
    deep: bool = False,
    donors: Iterable[StrPath] = (),
) -> Report:
    """Check every byte of a tracked directory against its signed history.

    Args:
        folder: The tracked directory.
        keys: Public key files to trust in addition to the user's.
        head: A file from `ledger head`, which the history must contain.
        deep: Also rebuild every revision and check every certificate.
        donors: Directories or Hub ids of the other models that certificates name. This implies `deep`.

    Returns:
        The report. Damage is a finding in it, not an exception.

    Raises:
        UsageError: `folder` isn't tracked, or a key or head file can't be read.
        FormatError: The ledger is in a newer format.
    """
    path, report, donors = resolve_tracked_directory(folder), Report(), tuple(donors)
    trusted = Keyring(path).list_trusted(keys)
    with lock_directory(path, writing=False):
        if is_interrupted(path):
            return Report([Finding("interrupted", INTERRUPTED_MESSAGE)])
        listing = list_checkpoint(path)
        # Hashing needs nothing from the database, so it doesn't wait for it.
        with ThreadPoolExecutor(1) as pool:
            history = pool.submit(_check_history, path, trusted, head, report)
            # Only the history says whether a file of a later format is held by tensor or as one blob.
            if any(map(is_later_format, (*listing.headers, *listing.problems))):
                listing.match_recorded(history.result() or State())
            actual, _ = listing.scan()
            recorded = history.result()
        known_keys = Keyring(path).keys()
        report.signer_names = {key.id: key.name for key in known_keys if key.name and key.id in report.signers}
        report.files, report.tensors = len(actual.files), sum(len(file.tensors) for file in actual.files.values())
        report.bytes = sum(file.size for file in actual.files.values())
        if recorded is not None:
            report.findings += compare_states(recorded, reconcile_state(path, recorded, actual), listing.problems)
            if not report.findings:
                report.findings, report.unchecked = check_external_inputs(path, recorded)
            if deep or donors:
                report.deep = check_deep(path, recorded, set(report.pruned_revisions), donors, report.findings)
    return report


def _check_history(directory: Path, trusted: frozenset[str], head: StrPath | None, report: Report) -> State | None:
    database, inventory = Database.for_directory(directory), StoreInventory(directory)
    try:
        chain = check_chain(database.iter_rows(), trusted, inventory.add_record)
    except IntegrityError as error:
        report.findings.append(Finding("database", str(error)))
        return None
    report.findings += chain.findings
    last = max(chain.digests, default=-1)
    report.records, report.head, report.signers = len(chain.digests), chain.digests.get(last), list(chain.signers)
    report.endorsed_keys = chain.endorsed_keys
    if chain.endorsed_keys and not chain.findings:  # A prune that no endorsement vouches for excuses no missing bytes.
        with suppress(IntegrityError):  # The schema's check below reports it.
            chain.pruned = set(History(database, trusted, None).get_pruned_revisions())
    report.has_store, report.store_exposed = inventory.has_store, is_store_exposed(directory)
    report.pruned_revisions, report.unrestorable_revision = sorted(chain.pruned), inventory.find_unrestorable(chain)
    try:
        database.check_schema()
        if chain.state is not None:
            database.read_state(chain.state.digest)
    except IntegrityError as error:
        report.findings.append(Finding("database", str(error)))

    for name in ("remembered", "given") if head is not None else ("remembered",):
        try:
            known_head = (
                read_signed_head(head, trusted)
                if head is not None and name == "given"
                else read_remembered_head(directory)
            )
        except IntegrityError as error:
            report.findings.append(Finding("head", str(error)))
            continue
        if known_head is not None:
            report.heads_compared.append(name)
            if problem := known_head.describe_mismatch(
                chain.digests.get(0), chain.digests.get(known_head.number), last
            ):
                hint = ACCEPT_HINT if name == "remembered" else f"The head compared with is {head}"
                report.findings.append(Finding("head", f"{problem}. {hint}"))
    return chain.state


def compare_states(recorded: State, actual: State, problems: dict[str, str]) -> list[Finding]:
    """Name each way in which the directory differs from the recorded state. `problems` are its unreadable paths."""
    findings = [
        Finding("file_changed", problem, file=path)
        if path in recorded.files
        else Finding("file_extra", f"file {path} isn't in the ledger", file=path)
        for path, problem in problems.items()
    ]
    differences = [part for part in split_moves(recorded.differences(actual)) if part.file not in problems]
    # Where the bytes that have left their location were recorded, to tell a swap or a rename from damage.
    displaced: dict[str, list[Tensor]] = defaultdict(list)
    for difference in differences:
        if isinstance(difference.before, Tensor):
            displaced[difference.before.sha256].append(difference.before)
    for difference in differences:
        is_whole_file = difference.file not in recorded.files or difference.file not in actual.files
        if difference.name is None or not is_whole_file:
            code, message = _describe_difference(difference, displaced)
            findings.append(Finding(code, message, file=difference.file, tensor=difference.name))
    return findings


def _describe_difference(difference: Difference, displaced: dict[str, list[Tensor]]) -> tuple[str, str]:
    before, after = difference.before, difference.after
    kind = "file" if difference.name is None else "tensor"
    if after is None:
        return f"{kind}_missing", f"{before if kind == 'tensor' else 'file ' + difference.file} is missing"
    if isinstance(after, Blob):
        if before is None:
            return "file_extra", f"file {after.file} isn't in the ledger"
        return "header_changed" if after.is_header else "file_changed", f"{after} changed"
    other = next((tensor for tensor in displaced.get(after.sha256, []) if tensor is not before), None)
    if not isinstance(before, Tensor):
        renamed = f": it has the bytes of {other.name}, so it was renamed or moved" if other else ""
        return "tensor_extra", f"{after} isn't in the ledger{renamed}"
    if before.value[:2] != after.value[:2]:
        specs = f"{before.dtype} {list(before.shape)} to {after.dtype} {list(after.shape)}"
        return "tensor_reshaped", f"{after} was reshaped or cast, from {specs}"
    swapped = f": it has the bytes of {other.name}, so they were swapped or moved" if other else ""
    return "tensor_changed", f"{after} changed, from {before.sha256[:12]} to {after.sha256[:12]}{swapped}"


def format_report(report: Report) -> Iterator[str]:
    yield from (f"FAIL {finding.message}" for finding in report.findings)
    if not report.ok:
        yield f"Not verified: {format_count(len(report.findings), 'finding')}."
        return
    names = report.signer_names
    signers = ", ".join(f"{names[key]} ({key[:16]})" if key in names else key[:16] for key in report.signers)
    yield (
        f"OK {format_count(report.records, 'record')}, {format_count(report.tensors, 'tensor')} "
        f"and {format_count(report.files, 'file')} "
        f"({format_size(report.bytes)}), head {str(report.head)[:12]}, signed by {signers}"
    )
    for key in report.endorsed_keys:
        yield f"Key {key[:16]} is untrusted or revoked here. A later endorsement covers its records."
    if not report.has_store:
        yield "This copy has no store, so no earlier revision can be restored from it."
    elif report.unrestorable_revision is not None:
        yield f"The store lacks bytes of revision {report.unrestorable_revision}: --deep lists what can't be restored."
    if report.pruned_revisions:
        yield f"Pruned revisions, of which only the digests are kept: {format_ranges(report.pruned_revisions)}."
    if report.store_exposed:
        yield EXPOSED_STORE_WARNING
    if not report.heads_compared:
        yield "There was no head to compare with, so a truncated history wouldn't be detected. See --head."
    yield from (f"Not checked: {item}" for item in report.unchecked)
    if report.deep is not None:
        rebuilt, checked = (
            format_count(report.deep["objects"], "object"),
            format_count(report.deep["certificates"], "certificate"),
        )
        scope = "unpruned revision" if report.pruned_revisions else "revision"
        yield f"Every {scope} can be rebuilt ({rebuilt}), and {checked} held."
        if count := report.deep.get("recomputed"):
            yield f"{format_count(count, 'tensor')} computed again from the recorded inputs, with the same bytes."
        if count := report.deep["withheld"]:
            yield f"Not checked: {format_count(count, 'private attachment')}, which `ledger pull --facts` fetches"
        groups: dict[tuple[int, str], list[str]] = defaultdict(list)
        for entry in report.deep["unchecked"]:
            groups[entry["record"], entry["needs"]].append(entry["tensor"])
        for (number, origin), tensors in groups.items():
            subject, verb = (
                (tensors[0], "needs") if len(tensors) == 1 else (format_count(len(tensors), "tensor"), "need")
            )
            # Besides another model, it may be one of this ledger's revisions or an evaluator.
            is_donor = not re.fullmatch(r"revision \d+|the evaluator .+", origin)
            yield f"Not checked: {subject} in record {number}, which {verb} {'--donor ' * is_donor}{origin}"
