"""A tracked transformers model in memory: following the head, committing, and rolling back."""

import json
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor

import ledger
from ledger import Json, Ledger, Record, Refused, Revision, UsageError
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.config import set_dtype
from surgery.errors import UncommittedChanges, Unsupported
from surgery.models import graft_storage
from surgery.models.revision import LoadedRevision
from surgery.models.versioned import Changes, VersionedModel
from surgery.runtime.devices import Device, resolve_device
from surgery.runtime.distributed import SINGLE_PROCESS, ProcessGroup
from surgery.runtime.tensors import get_torch_dtype, to_float32

# By default, `commit` refuses if rounding to the stored dtype keeps less than this share of the change.
_MIN_RETAINED_SHARE = 0.5


class VersionedLanguageModel(VersionedModel):
    """A causal language model that follows its ledger's head, or stays at the revision `rev`."""

    trains_in_training_mode = False  # The host is frozen, so its dropout stays off.

    @torch.inference_mode(False)
    def __init__(
        self, repository: Ledger, rev: Revision = None, device: Device = None, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self.ledger, self.group = repository, group
        group.recover_ledger(repository)
        self._pinned_record = None if rev is None else repository.record(rev)
        mesh = group.create_mesh(resolve_device(device))
        self._loaded = LoadedRevision(repository, self.get_target(), device, mesh)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.ledger.folder)!r}, revision {self.record.number})"

    @property
    def model(self) -> Any:
        """The transformers model, frozen and in evaluation mode.

        Its parameters have their stored dtypes, and its calls compute in float32. A parameter that you train becomes
        float32 at its first pass. `model.float()` converts them all.

        It follows the head unless you have changed its weights. `commit` records such changes and `sync` discards them.
        """
        loaded = self._follow_head_unless_changed()
        loaded.is_exposed = True
        return loaded.model

    @property
    def tokenizer(self) -> Any:
        """The transformers tokenizer of the same revision as `model`."""
        return self._follow_head_unless_changed().tokenizer

    @property
    def adapter(self) -> ArchitectureAdapter:
        """The structure of `model`."""
        return self._follow_head_unless_changed().adapter

    @property
    def record(self) -> Record:
        return self._loaded.record

    def commit(self, message: str, *, dtype: torch.dtype | None = None) -> Record | None:
        """Record the changes that you have made to the weights of `model`, such as by training it.

        The values are rounded to the stored dtype, in memory too, so that the model equals the new revision.

        Args:
            message: The record's message, which is public.
            dtype: `torch.float32` stores the changed tensors without rounding, and sets the config's dtype. The stored
                dtype accepts the rounding, however much of the change it erases.

        Returns:
            The new record, or None if nothing differs.

        Raises:
            Refused: A value isn't finite, or `dtype` is None and rounding would erase more than half of the change.
            StaleHead: The directory's files changed after the model was loaded.
            Unsupported: Tensors were added, removed or resized.
            UsageError: The model was opened at a revision, or `dtype` is neither float32 nor the stored one.

        After an exception, the model still has your changes.
        """
        self.require_writable()
        changes = self.find_changes()
        pairs = _require_pairs(changes)
        stored_dtypes = {get_torch_dtype(stored.dtype) for stored, _ in pairs.values()}
        if pairs and dtype not in (None, torch.float32, *stored_dtypes):
            raise UsageError(f"dtype must be torch.float32 or the stored dtype, not {dtype!r}")
        if dtype is None and (retained := self._measure_retained_share(pairs)) < _MIN_RETAINED_SHARE:
            narrowest = min(stored_dtypes, key=lambda stored_dtype: stored_dtype.itemsize)
            raise Refused(
                f"rounding to {narrowest} would keep only {retained:.0%} of the change: pass dtype=torch.float32 "
                f"to store it exactly, or dtype={narrowest} to accept the rounding"
            )
        return self.commit_changes(changes, message, "change", widen=dtype == torch.float32)

    def rollback(self, to: Revision = None) -> Record | None:
        """Undo the newest change still in force, or go to revision `to`: in memory and on disk, bit for bit.

        Returns:
            The rollback's record, or None if the directory has that revision's files already.

        Raises:
            UncommittedChanges: The weights were changed in memory.
            UsageError: The model was opened at a revision, or there is nothing to undo.
        """
        self.require_writable()
        self.require_unchanged()
        record = self.ledger.rollback(to)
        self.load(self.ledger.head, discard=False)
        return record

    def require_committed(self, *, quick: bool = False) -> Record:
        """With `quick`, trust torch's version counters, which miss writes through `.data`, in place of hashing."""
        if quick and not self._loaded.has_version_changes() and self._loaded.has_original_storage():
            return self.follow_head()
        record = super().require_committed()
        if not self._loaded.has_original_storage():  # The values are the same, in another dtype or on another device.
            with torch.inference_mode(False):
                self._loaded.reload(record)
        return record

    def require_writable(self) -> None:
        if self._pinned_record:
            raise UsageError(
                f"this model was opened at revision {self.record.number}: open it without one to change it"
            )

    def get_target(self) -> Record:
        return self._pinned_record or self.ledger.head

    def find_changes(self) -> Changes:
        return self._loaded.find_changes()

    @torch.inference_mode(False)
    def load(self, record: Record, *, discard: bool = True) -> None:
        if discard and (not self._loaded.has_original_storage() or self.find_changes()):
            self._loaded.reload(record)
        else:
            self._loaded.move_to(record)

    @torch.inference_mode(False)
    def commit_changes(
        self, changes: Changes, message: str, kind: str, details: Json | None = None, *, widen: bool = False
    ) -> Record | None:
        """With `widen`, the changed floating-point tensors are stored in float32."""
        if not (pairs := _require_pairs(changes)):
            return None
        dtypes = {name: get_torch_dtype(stored.dtype) for name, (stored, _) in pairs.items()}
        widened = [name for name, dtype in dtypes.items() if widen and dtype.is_floating_point and dtype.itemsize < 4]
        dtypes |= dict.fromkeys(widened, torch.float32)
        with self.ledger.change(message, kind=kind, details=details, base=self.record) as change:
            for name, (stored, current) in pairs.items():
                if not (values := current.to(dtypes[name])).isfinite().all():
                    raise Refused(f"{name} has values that aren't finite in {dtypes[name]}, so nothing was recorded")
                change.put(name, values, stored.file)
            if widened:  # A stock loader converts every tensor to the config's dtype.
                config = json.loads(self.ledger.read_file("config.json", self.record)) | {"dtype": "float32"}
                set_dtype(config, "float32")
                change.write_file("config.json", (json.dumps(config, indent=2) + "\n").encode())
        # Round in place, so that the user's references to the model and its parameters stay valid.
        stored_names = self._loaded.tensors | graft_storage.list_graft_tensors(self.ledger.state(change.record))
        for name, value in self._loaded.model.state_dict().items():
            for stored_name in dtypes.keys() & self._loaded.adapter.find_stored_names(name, value, stored_names):
                value.copy_(value.to(dtypes[stored_name], copy=True))
                break
        self._loaded.mark_loaded(change.record)
        return change.record

    def fork(self) -> Self:
        return self

    def release_fork(self, *, reload: bool = False) -> Changes:
        if reload:
            with torch.inference_mode(False):
                self._loaded.reload(self.get_target())
        else:
            self.sync()
        return {}

    def adopt_fork(self, fork: Self) -> None:
        self.follow_head()

    def _follow_head_unless_changed(self) -> LoadedRevision:
        with suppress(UncommittedChanges):
            self.follow_head()
        return self._loaded

    def _measure_retained_share(self, pairs: dict[str, tuple["ledger.Tensor", Tensor]]) -> float:
        """The projection of the rounded change onto the exact change, relative to the exact change."""
        if all(get_torch_dtype(stored.dtype).itemsize >= current.itemsize for stored, current in pairs.values()):
            return 1.0
        retained, total = 0.0, 0.0
        for name, (stored, current) in pairs.items():
            original = to_float32(self.ledger.read(name, self.record, stored.file), current.device)
            exact_change = current - original
            retained += float(((current.to(get_torch_dtype(stored.dtype)) - original) * exact_change).sum())
            total += float(exact_change.square().sum())
        return retained / total if total else 0.0


def _require_pairs(changes: Changes) -> dict[str, tuple[ledger.Tensor, Tensor]]:
    pairs = {}
    for name, (stored, current) in sorted(changes.items()):
        if stored is None or current is None:
            raise Unsupported(
                f"{name} was added, removed or resized, and `commit` records only new values: merge any adapter into "
                "the weights, or call `model.save_pretrained(DIR)` and then `ledger commit --from DIR`"
            )
        pairs[name] = stored, current
    return pairs
