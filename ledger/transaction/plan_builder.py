"""Accumulates the edits of a `Change`, and derives the new state, headers and shard index from them."""

__lazy_modules__ = ["ledger.core.numerics.lowrank", "ledger.transaction.spooled_update"]

import json
import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from ledger.core.certificates import Assembly, list_certificate_sources
from ledger.core.numerics.lowrank import LowRank, UpdatedMatrix
from ledger.core.segments import Blob, Json, Location, Segment, Tensor, compute_sha256
from ledger.core.state import File, State
from ledger.errors import IntegrityError, ProvenanceError, UsageError
from ledger.formats.base import CheckpointFormat
from ledger.formats.checkpoint import check_loadable
from ledger.formats.loader_rules import is_index
from ledger.formats.registry import find_format
from ledger.storage.objects.codecs import Factors
from ledger.storage.resolver import ContentResolver, create_missing_error
from ledger.transaction.plan import CommitPlan
from ledger.transaction.spooled_update import spool_update
from ledger.utils.content import BLOCK_SIZE, Bytes, Content, Spool
from ledger.utils.fingerprints import FingerprintingHasher


class PlanBuilder:
    """Owns all mutable state of a change. The plan that it builds shares none of it."""

    def __init__(self, directory: Path, base: State, spool: Spool) -> None:
        self.base, self.resolver, self._spool = base, ContentResolver(directory, base), spool
        self._pending: dict[Location, Segment | None] = {}
        self._added: dict[str, Tensor] = {}
        self._updates: dict[Location, tuple[Factors, ...]] = {}
        self._hints: dict[Location, tuple[Factors, ...]] = {}
        self._certificates: dict[Location, Json] = {}
        self._fingerprints: dict[str, bytes] = {}
        self._drifts: dict[tuple[Segment | None, Segment | None], Json] = {}

    def find_tensor(self, name: str, file: str | None) -> Tensor | None:
        """Return the tensor as the edits so far leave it."""
        added = self._added.get(name) if file is None else None
        tensor = added or self.resolver.find_tensor(self.base, name, file)
        segment = self._pending.get((file or (tensor.file if tensor else ""), name), tensor)
        return segment if isinstance(segment, Tensor) else None

    def stage_tensor(
        self,
        file: str,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        content: Content,
        certificate: Assembly | None = None,
    ) -> None:
        """Copy `content` to the spool, and check `certificate` against the copy."""
        for source in (part.source for part in certificate.parts) if certificate else ():
            if source.content.compute_digest() != source.tensor.sha256:
                raise IntegrityError(f"the source {source.tensor} changed since it was hashed")
        spooled = content if content.is_private else self._spool.add(content)
        tensor = Tensor(file, name, dtype, shape, self._hash_spooled(spooled))
        if certificate is not None and certificate is not content:
            certificate.check(tensor)
        self.resolver.supply(tensor.sha256, spooled)
        self._set_segment(tensor, certificate)

    def _hash_spooled(self, content: Content) -> str:
        if content.size < BLOCK_SIZE:  # A fingerprint would cost more to set up than it saves.
            return content.compute_digest()
        hasher = FingerprintingHasher()
        for block in content.iter_blocks():
            hasher.update(block)
        digest, self._fingerprints[digest] = hasher.finalize()
        return digest

    def stage_hinted(self, tensor: Tensor, content: Content, hint: LowRank) -> None:
        """Give `tensor` the bytes of `content`, which `hint` approximates."""
        UpdatedMatrix(content, tensor.dtype, tensor.shape, [hint])  # Checks the dtype and the shape.
        earlier = self._get_factors(tensor)
        self.stage_tensor(tensor.file, tensor.name, tensor.dtype, tensor.shape, content)
        if earlier is not None:
            self._hints[tensor.file, tensor.name] = (*earlier, Factors(hint.rank, hint.to_bytes()))

    def _get_factors(self, tensor: Tensor) -> tuple[Factors, ...] | None:
        """The factors so far. None after any other edit, as factors then no longer lead from the recorded bytes."""
        location = tensor.file, tensor.name
        return self._updates.get(location) or self._hints.get(location, None if location in self._pending else ())

    def stage_update(self, tensor: Tensor, update: LowRank) -> float:
        """Returns the sum of the squared rounding errors."""
        location = tensor.file, tensor.name
        earlier, series = self._get_factors(tensor), self._hints if location in self._hints else self._updates
        UpdatedMatrix(Bytes(b""), tensor.dtype, tensor.shape, [update])  # Checks the dtype and the shape.
        spooled = self._spool.reserve(tensor.size)
        results = (spool_update(tensor, base, update, spooled) for base in self.resolver.iter_candidates(tensor))
        if (result := next(filter(None, results), None)) is None:
            raise create_missing_error(tensor)
        # Processors differ in the NaN that they produce, so only finite results can be replayed.
        if not math.isfinite(result.squared_error):
            raise UsageError(f"the update would leave values in {tensor.name} that aren't finite")
        updated = replace(tensor, sha256=result.sha256)
        self.resolver.supply(updated.sha256, spooled)
        self._fingerprints.update(result.fingerprints)
        self._drifts[tensor, updated] = result.drift
        self._set_segment(updated)
        if earlier is not None:
            series[location] = (*earlier, Factors(update.rank, update.to_bytes()))
        return result.squared_error

    def stage_assembly(self, file: str, name: str, assembly: Assembly) -> None:
        if assembly.axis is not None:
            self.stage_tensor(file, name, assembly.dtype, assembly.shape, assembly, assembly)
            return
        # The write path hashes a whole copy as it writes it, so it needn't pass through the spool.
        source = assembly.parts[0].source
        if self.resolver.get_supplied(source.tensor.sha256) is None:
            self.resolver.supply(source.tensor.sha256, source.content)
        self._set_segment(replace(source.tensor, file=file, name=name), assembly)

    def stage_file(self, path: str, data: bytes) -> None:
        self._set_segment(self._add_blob(path, data, is_header=False))

    def remove_tensor(self, tensor: Tensor) -> None:
        self._set_pending((tensor.file, tensor.name), None)
        self._added.pop(tensor.name, None)

    def remove_file(self, path: str) -> None:
        segments = [segment for (file, _), segment in self._pending.items() if file == path and segment]
        segments += self.base.files[path].segments if path in self.base.files else []
        if not segments:
            raise UsageError(f"there is no tracked file {path}")
        for segment in segments:
            self._set_pending((path, segment.name), None)
        self._added = {name: tensor for name, tensor in self._added.items() if tensor.file != path}

    def _set_pending(self, location: Location, segment: Segment | None) -> None:
        self._pending[location] = segment
        self._updates.pop(location, None)
        self._hints.pop(location, None)
        self._certificates.pop(location, None)

    def _set_segment(self, segment: Segment, certificate: Assembly | None = None) -> None:
        location = segment.file, segment.name
        self._set_pending(location, segment)
        if certificate is not None:
            self._certificates[location] = certificate.to_json()
        if isinstance(segment, Tensor) and self.base.get_segment(*location) is None:
            self._added[segment.name] = segment

    def _add_blob(self, path: str, data: bytes, *, is_header: bool) -> Blob:
        blob = Blob(path, len(data), compute_sha256(data), is_header)
        self.resolver.supply(blob.sha256, Bytes(data))
        return blob

    def build_state(self) -> State:
        files = dict(self.base.files)
        by_file: dict[str, dict[str | None, Segment | None]] = defaultdict(dict)
        for (path, name), segment in self._pending.items():
            by_file[path][name] = segment
        reshaped = set()
        for path, segments in by_file.items():
            old, file_format = files.pop(path, None), find_format(path)
            merged = {segment.name: segment for segment in (old.segments if old else [])} | segments
            blob, tensors = merged.get(None), {item.name: item for item in merged.values() if isinstance(item, Tensor)}
            if file_format and (blob is None or _get_specs(tensors) != _get_specs(old.tensors if old else {})):
                blob = self._build_header(file_format, path, tensors) if tensors else None
                reshaped.add(path)
            if isinstance(blob, Blob):
                files[path] = File.from_segments(blob, tensors)
        for index in [path for path in files if reshaped and is_index(path) and path not in by_file]:
            files[index] = self._rebuild_index(files, index, reshaped)
        return State(files.values())

    def _build_header(self, file_format: CheckpointFormat, path: str, tensors: Mapping[str, Tensor]) -> Blob:
        if file_format.has_fixed_layout:
            raise UsageError(
                f"a change can't add, remove, cast or reshape a tensor of the {file_format.name} file {path}: "
                "write the file with another tool, and commit it"
            )
        old = self.base.files.get(path)
        metadata = self.resolver.get_header(old).metadata if old else file_format.default_metadata
        return self._add_blob(path, file_format.build_header(_get_specs(tensors), metadata), is_header=True)

    def _rebuild_index(self, files: Mapping[str, File], index: str, reshaped: set[str]) -> File:
        """The index, naming each tensor's shard as it is now."""
        fields = json.loads(self.resolver.read_file(self.base, index))
        directory = self.resolver.get_loader_rules(self.base).get_shard_directory(index)
        shards = {posixpath.normpath(posixpath.join(directory, name)): name for name in fields["weight_map"].values()}
        if not reshaped & shards.keys():
            return files[index]
        present = {name for path in shards if path in files for name in files[path].tensors}
        for name, tensor in self._added.items():  # A file becomes a shard when a tensor of the model moves there.
            if name in fields["weight_map"] and name not in present:
                shards.setdefault(tensor.file, posixpath.relpath(tensor.file, directory or "."))
        tensors = [tensor for path in shards if path in files for tensor in files[path].tensors.values()]
        fields["weight_map"] = {tensor.name: shards[tensor.file] for tensor in tensors}
        totals = {"total_size": sum(tensor.size for tensor in tensors)}
        retained = {key: value for key, value in (fields.get("metadata") or {}).items() if key != "total_parameters"}
        text = json.dumps(fields | {"metadata": retained | totals}, indent=2, sort_keys=True) + "\n"
        return File.from_segments(self._add_blob(index, text.encode(), is_header=False), {})

    def build_plan(self, template: CommitPlan, get_state: Callable[[int], State]) -> CommitPlan:
        """Return `template` with the edits. `get_state` returns a revision's state, to check certificates against."""
        after = self.build_state()
        if any(name is None for _, name in self._pending) or after.files.keys() != self.base.files.keys():
            check_loadable(after.files, lambda path: self.resolver.read_file(after, path))
        for path in after.files.keys() - self.base.files.keys():
            if conflict := next((other for other in after.files if other.startswith(f"{path}/")), None):
                raise UsageError(f"{path} can't be a file, as it is the directory of {conflict}")
        for certificate in self._certificates.values():
            for tensor, origin in list_certificate_sources(certificate):
                if isinstance(origin, int) and get_state(origin).get_segment(tensor.file, tensor.name) != tensor:
                    raise ProvenanceError(f"revision {origin} doesn't hold {tensor}: take another model's from a Donor")
        return replace(
            template,
            after=after,
            contents=self.resolver.copy_supplied(),
            updates=dict(self._updates),
            hints=dict(self._hints),
            certificates=dict(self._certificates),
            fingerprints=dict(self._fingerprints),
            drifts=dict(self._drifts),
        )


def _get_specs(tensors: Mapping[str, Tensor]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: tensor.value[:2] for name, tensor in tensors.items()}
