"""`verify --deep`: every revision can be rebuilt, and every certificate and derivation still holds."""

__lazy_modules__ = ["importlib.metadata"]

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from importlib.metadata import entry_points
from pathlib import Path

from ledger.core.certificates import Assembly, Source, list_certificate_sources
from ledger.core.chain import Finding
from ledger.core.changes import Changed
from ledger.core.derivations import Derivation, Parent, find_derivation, list_parents
from ledger.core.paths import LEDGER_DIRECTORY
from ledger.core.pruning import find_pruned_digests
from ledger.core.records import Record
from ledger.core.segments import Json, Segment, Tensor, compute_sha256
from ledger.core.state import State
from ledger.errors import LedgerError, ProvenanceError
from ledger.formats.hub import locate_model
from ledger.operations.donors import Donor
from ledger.storage.database import Database
from ledger.storage.resolver import ContentResolver, create_missing_error
from ledger.storage.withheld import read_withheld_digests
from ledger.utils.content import Buffer, Bytes, Content, find_verified, map_parallel
from ledger.utils.paths import StrPath

EVALUATOR_GROUP = "ledger.evaluators"
"""The entry points that evaluate derivations. Through them the ledger runs a merge without depending on its code."""

type Evaluator = Callable[[Json, Callable[[Json], Buffer]], Buffer]
"""From an expression tree, and a function that reads one of its leaves, to the tensor's bytes."""


def check_deep(
    directory: Path, head: State, pruned: Collection[int], donors: Iterable[StrPath], findings: list[Finding]
) -> Json:
    """Add to `findings`, and return what was checked. The chain that leads to `head` has been verified."""
    resolver = ContentResolver(directory, head)
    checker = _ProvenanceChecker(resolver, donors)
    counts: Json = {"objects": 0, "certificates": 0, "recomputed": 0, "withheld": 0, "unchecked": []}
    database = Database.for_directory(directory)
    # The bytes of pruned revisions are gone on purpose.
    checked_digests = set(find_pruned_digests(database.iter_records(), pruned))
    withheld_digests = read_withheld_digests(resolver.store.root)
    thin = False
    for record in database.iter_records():
        thin = thin or (record.number == 0 and bool(record.details.get("thin")))
        new = {c.after.sha256: c.after for c in record.changes if c.after and c.after.sha256 not in checked_digests}
        checked_digests |= new.keys()
        segments = list(new.values())
        rebuildable = map_parallel(partial(_can_rebuild, resolver, thin=thin), segments)
        for segment in [segment for segment, ok in zip(segments, rebuildable, strict=True) if not ok]:
            message = f"revision {record.number} can't be rebuilt: {create_missing_error(segment)}"
            findings.append(Finding("object", message, record.number, segment.file, segment.name))
        for name, digest in record.attachments.items():
            is_withheld = digest in withheld_digests and not resolver.store.contains(digest)
            counts["withheld" if is_withheld else "objects"] += 1
            if not is_withheld and resolver.store.read(digest) is None:
                findings.append(
                    Finding("object", f"attachment {name} of record {record.number} is lost", record.number)
                )
        counts["objects"] += len(new)
        checker.check_record(record, counts, findings)
    return counts


def _can_rebuild(resolver: ContentResolver, segment: Segment, thin: bool) -> bool:
    """A ledger that isn't thin must survive the loss of its working files, so for it only the store counts."""
    if thin or segment.size == 0:
        return resolver.find_verified(segment) is not None
    return find_verified(resolver.store.iter_candidates(segment.sha256), segment.sha256) is not None


class _DonorIndex:
    """A donor that the auditor gave. It supplies a tensor only under the name that the certificate says."""

    def __init__(self, source: StrPath) -> None:
        self._directory, self._name = locate_model(source)
        self._working = Donor(self._directory, history=False)

    def prefetch_sources(self, parents: Iterable[Parent]) -> None:
        """Hash on all cores what a record will ask for."""
        self._working.sources(t.name for t, origin in parents if isinstance(origin, str) and self._may_contain(t))

    def _may_contain(self, tensor: Tensor) -> bool:
        return (
            tensor.name in self._working.tensor_specs
            and self._working.tensor_specs[tensor.name][1:] == tensor.value[:2]
        )

    def find_content(self, tensor: Tensor) -> Content | None:
        if self._may_contain(tensor) and (source := self._working.source(tensor.name)).tensor.value == tensor.value:
            return source.content
        return (
            ContentResolver(self._directory, State()).find_verified(tensor)
            if tensor in self._historical_tensors
            else None
        )

    def matches_origin(self, origin: str) -> bool:
        return self._name in (origin, origin.rpartition("@")[0])

    def has_contained(self, tensor: Tensor) -> bool:
        """Now or earlier. A published copy has the records of what it held, and not the bytes."""
        return tensor in self._historical_tensors or self.find_content(tensor) is not None

    @cached_property
    def _historical_tensors(self) -> set[object]:
        """What a tracked donor has held. The digest proves the bytes, so its key needn't be trusted."""
        records = (
            Database.for_directory(self._directory).iter_records()
            if (self._directory / LEDGER_DIRECTORY).is_dir()
            else ()
        )
        return {change.after for record in records for change in record.tensors}


class _ProvenanceChecker:
    """Checks the certificates and derivations of each record, oldest first."""

    def __init__(self, resolver: ContentResolver, donors: Iterable[StrPath]) -> None:
        self._resolver, self._donor_indexes = resolver, [_DonorIndex(donor) for donor in donors]
        # The revisions at which each tensor was added and removed, alternately.
        self._lifetimes: dict[Tensor, list[int]] = defaultdict(list)

    def check_record(self, record: Record, counts: Json, findings: list[Finding]) -> None:
        for donor_index in self._donor_indexes:
            donor_index.prefetch_sources(_iter_claimed_parents(record))
        for change in record.tensors:
            code = "derivation" if change.certificate is None else "certificate"
            try:
                if change.certificate is not None:
                    missing = self._check_certificate(change, record.number)
                elif change.after and (derivation := find_derivation(record, change.name)):
                    missing = self._check_derivation(change, record.number, derivation)
                else:
                    continue
            except ProvenanceError as error:
                findings.append(Finding(code, str(error), record.number, change.file, change.name))
                continue
            counts["recomputed" if change.certificate is None else "certificates"] += not missing
            position = {"record": record.number, "file": change.file, "tensor": change.name}
            counts["unchecked"] += [position | {"needs": origin} for origin in missing]
        for change in record.tensors:
            for side in (change.before, change.after):
                if isinstance(side, Tensor):
                    self._lifetimes[side].append(record.number)

    def _check_certificate(self, change: Changed, number: int) -> list[str]:
        """Raise if the certificate is false. Returns the origins of the sources that were unavailable."""
        assert change.certificate is not None and isinstance(change.after, Tensor)
        parents = [Parent(*source) for source in list_certificate_sources(change.certificate)]
        # A whole copy is proved by its digest, and the object behind that is checked on its own.
        contents = [self._find_content(parent, number, change.certificate["axis"] is not None) for parent in parents]
        sources = [Source(p.tensor, c or Bytes(b""), p.origin) for p, c in zip(parents, contents, strict=True)]
        assembly, missing = Assembly.from_json(change.certificate, sources), _list_missing_origins(parents, contents)
        (assembly.check_spec if missing else assembly.check)(change.after)
        return missing

    def _check_derivation(self, change: Changed, number: int, derivation: Derivation) -> list[str]:
        """Raise unless the derivation gives the tensor's bytes. Returns what was unavailable."""
        assert isinstance(change.after, Tensor)
        contents = {parent: self._find_content(parent, number, True) for parent in derivation.parents}
        if missing := _list_missing_origins(derivation.parents, list(contents.values())):
            return missing
        if (evaluate := _load_evaluator(derivation.evaluator)) is None:
            return [f"the evaluator {derivation.evaluator}, which isn't installed"]

        def read_leaf(leaf: Json) -> Buffer:
            content = contents[Parent.from_json(leaf)]
            assert content is not None
            return content.read_all()

        expression = derivation.expression
        try:
            actual = expression["dtype"], tuple(expression["shape"]), compute_sha256(evaluate(expression, read_leaf))
        except (LedgerError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise ProvenanceError(f"the derivation of {change.after} can't be evaluated: {error!r}") from None
        if actual != change.after.value:
            raise ProvenanceError(f"{change.after} isn't what {expression.get('op')} gives from its recorded inputs")
        return []

    def _find_content(self, parent: Parent, number: int, needs_bytes: bool) -> Content | None:
        """The bytes of a source of record `number`. Raises if its origin is known not to have held it."""
        tensor, origin = parent
        if isinstance(origin, int):
            if origin >= number or sum(boundary <= origin for boundary in self._lifetimes.get(tensor, [])) % 2 == 0:
                raise ProvenanceError(f"revision {origin} doesn't hold {tensor}, which record {number} takes from it")
            return self._resolver.find_verified(tensor) if needs_bytes else Bytes(b"")
        # The named donor answers first: that another one has the bytes would only show that the credit is wrong.
        named = [donor_index for donor_index in self._donor_indexes if donor_index.matches_origin(origin)]
        if named and not any(donor_index.has_contained(tensor) for donor_index in named):
            raise ProvenanceError(
                f"record {number} takes {tensor.name} with digest {tensor.sha256[:12]} from {origin}, "
                "and the donor of that name doesn't hold it"
            )
        contents = (donor_index.find_content(tensor) for donor_index in self._donor_indexes)
        return next((content for content in contents if content is not None), None)


def _iter_claimed_parents(record: Record) -> Iterator[Parent]:
    for change in record.tensors:
        with suppress(ProvenanceError):  # `check_record` reports it.
            yield from list_parents(record, change)


def _list_missing_origins(parents: Sequence[Parent], contents: Sequence[Content | None]) -> list[str]:
    origins = (parent.origin for parent, content in zip(parents, contents, strict=True) if content is None)
    return list(dict.fromkeys(origin if isinstance(origin, str) else f"revision {origin}" for origin in origins))


@cache
def _load_evaluator(name: str) -> Evaluator | None:
    return next((entry.load() for entry in entry_points(group=EVALUATOR_GROUP, name=name)), None)
