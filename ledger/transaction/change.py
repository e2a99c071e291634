"""The public interface for building one record."""

__lazy_modules__ = ["ledger.core.numerics.arrays", "ledger.core.numerics.lowrank"]

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from ledger.core.certificates import Assembly, Part, Source
from ledger.core.dtypes import ALL_DTYPES, DTYPES, count_bits
from ledger.core.numerics.arrays import array_from_bytes, array_to_bytes
from ledger.core.numerics.lowrank import LowRank
from ledger.core.paths import is_git_file, is_trackable
from ledger.core.records import Record
from ledger.core.segments import Difference, Json, Tensor
from ledger.core.state import State
from ledger.errors import UsageError
from ledger.formats.ignore import IGNORE_FILE, compile_patterns
from ledger.formats.loader_rules import WEIGHTS_NAME
from ledger.formats.registry import find_format, list_suffixes
from ledger.formats.weight_copies import drop_stale_copies
from ledger.storage.resolver import create_unknown_tensor_error
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from ledger.transaction.plan_builder import PlanBuilder
from ledger.transaction.session import Session
from ledger.utils.content import Buffer, Bytes, Spool


class Change:
    """The edits of one record. Nothing is written to the directory until the `with` block ends without an exception.

    `name` is a tensor's stored name. `file` selects a tensor that a loader doesn't read, or the file for a new one.
    Every method raises UsageError for an unknown tensor or file, and after the block has ended. Several threads may
    call `read`, `write`, `put` and `update` at once, for different tensors.
    """

    def __init__(self, builder: PlanBuilder, details: Json) -> None:
        self._builder: PlanBuilder | None = builder
        self._details = details
        self._attachments: dict[str, bytes] = {}
        self._record: Record | None = None

    def _get_builder(self) -> PlanBuilder:
        if self._builder is None:
            raise UsageError("this change is closed: start another with `change`")
        return self._builder

    @property
    def details(self) -> Json:
        """Public JSON values that are signed with the record. They may be updated during the block."""
        return self._details

    @property
    def record(self) -> Record:
        """The committed record. Raises UsageError until the block has ended."""
        if self._record is None:
            raise UsageError("this change has no record: it is made when the `with` block ends")
        return self._record

    def read(self, name: str, file: str | None = None) -> Any:
        """Return a copy of a tensor, with the edits so far, as a NumPy array."""

        tensor = self._require_tensor(name, file)
        return array_from_bytes(self._get_builder().resolver.read(tensor), tensor.dtype, tensor.shape)

    def write(self, name: str, values: Any, file: str | None = None, *, hint: LowRank | None = None) -> None:
        """Replace a tensor's values.

        Args:
            name: The tensor's stored name.
            values: An array or torch tensor of the stored dtype and shape, or the raw bytes for a packed dtype.
            file: Its file, if several hold that name.
            hint: An update that gives `values` to within rounding. The store then keeps its factors, and only the
                values that they don't reproduce. A hint that explains less than half of the change is dropped.

        Raises:
            UsageError: `values` has another dtype, shape or size, or `hint` doesn't fit the tensor.
        """
        old = self._require_tensor(name, file)
        data, dtype, shape = _serialize_values(values, old.dtype, old.shape)
        if (dtype, shape) != old.value[:2]:
            raise UsageError(
                f"{name} is stored as {old.dtype} {list(old.shape)}, and the new values are {dtype} {list(shape)}. "
                "Convert them, or use `put` to change the tensor's dtype or shape"
            )
        if hint is None:
            self._get_builder().stage_tensor(old.file, name, dtype, shape, Bytes(data))
        elif isinstance(hint, LowRank):
            self._get_builder().stage_hinted(old, Bytes(data), hint)
        else:
            raise UsageError(f"hint must be a LowRank, from LowRank.quantise, got {type(hint).__name__}")

    def put(
        self,
        name: str,
        values: Any,
        file: str | None = None,
        *,
        dtype: str | None = None,
        shape: Sequence[int] | None = None,
        certificate: Assembly | None = None,
    ) -> None:
        """Add a tensor, or replace one with another of any dtype and shape.

        Args:
            name: The tensor's stored name.
            values: An array, a torch tensor, or raw bytes.
            file: The file to hold it. By default its present file, or else the last weight file.
            dtype: The stored dtype of raw bytes, such as `F4`.
            shape: The shape of raw bytes.
            certificate: The sources that the values are claimed to come from.

        Raises:
            ProvenanceError: `values` differs from what `certificate` gives.
        """
        data, dtype, shape = _serialize_values(values, dtype, None if shape is None else tuple(shape))
        self._get_builder().stage_tensor(self._select_file(name, file), name, dtype, shape, Bytes(data), certificate)

    def update(self, name: str, update: LowRank, file: str | None = None) -> float:
        """Add a low-rank update to a matrix or a stack of matrices. The store keeps the factors, not the new bytes.

        Args:
            name: The tensor's stored name.
            update: Factors for the matrix's shape.
            file: Its file, if several hold that name.

        Returns:
            The sum of the squared errors of rounding the result to the stored dtype.

        Raises:
            UsageError: The shape or dtype doesn't fit, or the result isn't finite.
        """
        return self._get_builder().stage_update(self._require_tensor(name, file), update)

    def copy(self, name: str, source: Source, file: str | None = None) -> None:
        """Make the tensor `name` a certified copy of `source`."""
        self.assemble(name, [Part(source)], None, file)

    def assemble(self, name: str, parts: Sequence[Part], axis: int | None, file: str | None = None) -> None:
        """Build a tensor from slices of others, with a certificate that lists them.

        Args:
            name: The tensor's stored name.
            parts: The sources and their index maps.
            axis: The axis to slice along, or None for a whole copy of one part.
            file: As for `put`.

        Raises:
            ProvenanceError: The parts' dtypes or shapes differ, or the map isn't one-to-one.
        """
        assembly = Assembly(parts, axis)
        self._get_builder().stage_assembly(self._select_file(name, file), name, assembly)

    def remove(self, name: str, file: str | None = None) -> None:
        """Remove the tensor `name`. The header and the shard index are updated."""
        self._get_builder().remove_tensor(self._require_tensor(name, file))

    def write_file(self, path: str, data: bytes) -> None:
        """Add or replace the file at the relative `path`, which must hold no tensors, such as config.json."""
        if not is_trackable(path) or find_format(path):
            raise UsageError(f"can't write {path}: give a relative path in the directory, and write tensors with `put`")
        if is_git_file(path):
            raise UsageError(f"can't write {path}: git's own files aren't tracked, so write it directly")
        if path == IGNORE_FILE:
            compile_patterns(bytes(data))
        self._get_builder().stage_file(path, bytes(data))

    def remove_file(self, path: str) -> None:
        """Remove the file at the relative `path`, with any tensors in it."""
        self._get_builder().remove_file(path)

    def attach(self, name: str, data: bytes) -> None:
        """Store private `data` under `name`. The record signs its digest, and `publish` omits it."""
        self._get_builder()
        self._attachments[name] = bytes(data)

    def preview(self) -> list[Difference]:
        """Return the differences that committing now would record, with their digests."""
        builder = self._get_builder()
        after = drop_stale_copies(builder.base, builder.build_state(), builder.resolver.get_loader_rules)
        return builder.base.differences(after)

    def _require_tensor(self, name: str, file: str | None) -> Tensor:
        if (tensor := self._get_builder().find_tensor(name, file)) is None:
            raise create_unknown_tensor_error(name, self._get_builder().base)
        return tensor

    def _select_file(self, name: str, file: str | None) -> str:
        """Return `file`, or by default the file that holds the tensor, or else the last weight file."""
        builder = self._get_builder()
        if file is None:
            tensor = builder.find_tensor(name, None) or builder.resolver.find_tensor(builder.base, name)
            file = tensor.file if tensor else [WEIGHTS_NAME, *builder.resolver.list_weight_files(builder.base)][-1]
        if (file_format := find_format(file)) is None or not is_trackable(file):
            suffixes = " or ".join(list_suffixes())
            raise UsageError(f"can't put tensors in {file}: give a relative path that ends in {suffixes}")
        if not name or name in file_format.reserved_names or not name.isprintable():
            raise UsageError(f"{name!r} can't be a tensor's name")
        return file

    def _commit(self, session: Session, template: CommitPlan) -> None:
        """Commit the edits with the kind, message and options of `template`."""
        get_state = (lambda number: State()) if session.is_new else cache(session.history.get_state)
        template = replace(template, details=dict(self._details), attachments=dict(self._attachments))
        self._record = commit_plan(session, self._get_builder().build_plan(template, get_state))


def _serialize_values(
    values: Any, dtype: str | None, shape: tuple[int, ...] | None
) -> tuple[Buffer, str, tuple[int, ...]]:
    if not isinstance(values, bytes | bytearray | memoryview):
        return array_to_bytes(values)
    data = bytes(values)
    if dtype not in ALL_DTYPES or shape is None:
        raise UsageError(f"bytes need a shape and one of the dtypes {', '.join(DTYPES)}")
    if 8 * len(data) != count_bits(dtype, shape) or min(shape, default=0) < 0:
        raise UsageError(f"{len(data)} bytes don't make a {dtype} tensor of shape {list(shape)}")
    return data, dtype, shape


@contextmanager
def open_change(directory: Path, base: State, spool_directory: Path, details: Json) -> Iterator[Change]:
    """Yield a Change on the state `base`. It is closed, and its spool deleted, when the block ends."""
    with closing(Spool(spool_directory)) as spool:
        change = Change(PlanBuilder(directory, base, spool), details)
        try:
            yield change
        finally:
            change._builder = None
