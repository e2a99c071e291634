"""Stores the bytes on both sides of a change, and measures its drift."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from ledger.core.changes import Changed
from ledger.core.numerics.drift import is_numeric, measure_drift
from ledger.core.segments import Difference, Json, Location, Segment, Tensor
from ledger.errors import Refused
from ledger.storage.objects.codecs import predict_content
from ledger.storage.objects.object_store import are_worth_storing
from ledger.storage.resolver import ContentResolver
from ledger.transaction.plan import CommitPlan
from ledger.transaction.small_tensors import measure_small_tensors
from ledger.utils.content import CORE_COUNT, MIN_BULK_COUNT, Content, map_with_progress, materialize_content
from ledger.utils.fingerprints import matches_fingerprint


class RevisionArchiver:
    """Ensures that the store can rebuild both sides of a change."""

    def __init__(self, resolver: ContentResolver, plan: CommitPlan, differences: Sequence[Difference]) -> None:
        self._resolver, self._store, self._plan, self._differences = resolver, resolver.store, plan, differences
        self._stored: set[str] = set()
        """The digests that the store is known to hold intact."""

    def store_old_segments(self) -> None:
        """The working file may have the last intact copy of what is about to be overwritten."""

        def store_segment(segment: Segment) -> None:
            if not self._match_packed(segment.sha256) and self._store.get_replay_cost(segment.sha256) is None:
                if (content := self._resolver.find_verified(segment)) is None:
                    if self._plan.irreversible:
                        return
                    raise Refused(
                        f"the recorded bytes of {segment} are unavailable, as the store lacks them or is damaged, so "
                        "this change couldn't be rolled back. Put the old files back and commit with --from, or pass "
                        "--irreversible"
                    )
                self._store.add_segment(segment, content)
            self._stored.add(segment.sha256)

        segments = {item.before.sha256: item.before for item in self._differences if item.before}
        self._stored.update(self._resolver.read_small(segments.values(), require_stored=True))
        remaining = [segment for digest, segment in segments.items() if digest not in self._stored]
        map_with_progress("Checking", store_segment, remaining, lambda segment: segment.size)

    def _match_packed(self, digest: str) -> bool:
        """Whether the store has only plain copies of `digest`, and one has the plan's fingerprint."""
        fingerprint = self._plan.fingerprints.get(digest)
        if fingerprint is None or self._store.open_object(digest) is not None:
            return False
        return any(matches_fingerprint(content, fingerprint) for content in self._store.iter_packed(digest))

    def store_packs(self, built: Mapping[str, Path]) -> None:
        """Copy whole each file that is mostly new: that is one write, and free where files can share blocks."""
        new_bytes: dict[str, int] = {}
        for difference in self._differences if not self._plan.thin else ():
            if (
                difference.file in built
                and difference.after
                and not difference.before
                and not self._store.contains(difference.after.sha256)
            ):
                new_bytes[difference.file] = new_bytes.get(difference.file, 0) + difference.after.size
        files = [self._plan.after.files[path] for path in new_bytes]
        for file in (file for file in files if file.blob.is_header and 2 * new_bytes[file.path] > file.size):
            ranges = {
                segment.sha256: (start, segment.size) for segment, start in self._resolver.list_segment_offsets(file)
            }
            self._store.add_pack(built[file.path], ranges)
            self._stored.update(ranges)

    def store_new_segments(self, certificates: Mapping[Location, Json]) -> list[Changed]:
        first = {difference.after.sha256: difference for difference in reversed(self._differences) if difference.after}

        unstored = [item.after for item in first.values() if item.after and self._is_new(item.after)]
        for segments in itertools.batched(unstored, 8192):
            if contents := self._resolver.read_small(segments):
                self._stored.update(self._store.add_small(contents))
        uncertified = [difference for difference in self._differences if difference.location not in certificates]
        drifts = measure_small_tensors(self._resolver, uncertified) if len(uncertified) >= MIN_BULK_COUNT else {}

        def process_difference(difference: Difference) -> Changed:
            before, after, certificate = difference.before, difference.after, certificates.get(difference.location)
            needs_storing = after is not None and first[after.sha256] is difference and self._needs_storing(after)
            if not needs_storing and (certificate or difference.location in drifts):
                return Changed(
                    difference.file, difference.name, before, after, certificate, drifts.get(difference.location)
                )
            drift = self._plan.drifts.get((before, after)) if certificate is None else None
            is_read = needs_storing or (certificate is None and drift is None and is_numeric(difference))
            with self._resolver.open_verified(before) if before and is_read else nullcontext() as old:
                new = self._get_new_content(after, needs_storing) if after and is_read else None
                drift = drift or (measure_drift(difference, old, new) if certificate is None else None)
                if new and needs_storing:
                    self._store_difference(difference, old, new, drift or {})
            return Changed(difference.file, difference.name, before, after, certificate, drift)

        if len(self._differences) >= MIN_BULK_COUNT:
            self._store.batch_small_objects()
        # The extra workers keep the cores busy while others wait for a sync.
        return map_with_progress("Storing", process_difference, self._differences, _get_new_size, CORE_COUNT + 2)

    def _store_difference(self, difference: Difference, old: Content | None, new: Content, drift: Json) -> None:
        before, after = difference.before, difference.after
        assert after is not None
        is_same_spec = isinstance(before, Tensor) and isinstance(after, Tensor) and before.value[:2] == after.value[:2]
        if not (old and before and is_same_spec and before.sha256 in self._stored):
            return self._store.add_segment(after, new)
        assert isinstance(before, Tensor) and isinstance(after, Tensor)
        if are_worth_storing(updates := self._plan.updates.get(difference.location, ()), after):
            return self._store.add_updates(after, new, before, updates)
        if are_worth_storing(hints := self._plan.hints.get(difference.location, ()), after):
            replayed = predict_content(old, after.dtype, after.shape, hints)
            with materialize_content(replayed, self._store.root) as prediction:
                residual = measure_drift(difference, prediction, new)
                if "l2" in residual and residual["l2"] <= drift.get("l2", 0) / 2:
                    return self._store.add_updates(after, new, before, hints, prediction)
        return self._store.add_delta(after, new, before.sha256, old)

    def _is_new(self, segment: Segment) -> bool:
        # Bytes that the plan doesn't bring were staged from an earlier revision, which the ledger holds already.
        if segment.sha256 not in self._plan.contents or segment.sha256 in self._stored:
            return False
        return not (self._plan.thin and isinstance(segment, Tensor))

    def _needs_storing(self, segment: Segment) -> bool:
        return self._is_new(segment) and self._store.get_replay_cost(segment.sha256) is None

    def _get_new_content(self, segment: Segment, to_store: bool) -> Content:
        """A spool is private. Any other file may have changed since it was hashed, and the store hashes it again."""
        supplied = self._resolver.get_supplied(segment.sha256)
        return (
            supplied
            if supplied is not None and (supplied.is_private or to_store)
            else self._resolver.require_verified(segment)
        )


def _get_new_size(difference: Difference) -> int:
    return difference.after.size if difference.after else 0
