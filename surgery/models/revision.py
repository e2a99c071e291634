"""A language model in memory that holds the weights of one revision."""

import hashlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ledger
from ledger import Array, IntegrityError, Ledger, Record, StaleHead
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.registry import create_adapter
from surgery.models import graft_storage
from surgery.models.loading import load_model, load_tokenizer
from surgery.models.stored_views import map_stored_views
from surgery.models.versioned import Changes, TensorPair, select_changed
from surgery.runtime import devices, shards
from surgery.runtime.devices import Device
from surgery.runtime.tensors import get_torch_dtype, to_torch

_HASH_BLOCK_SIZE = 1 << 20  # Values at a time, which then stay in the CPU cache from rounding to hashing.


class LoadedRevision:
    """A model, its tokenizer and its grafts at `record`. Moving to another revision reads only what differs.

    Attributes:
        tensors: The host model's stored tensors at `record`, by name.
        is_exposed: Whether user code has had the model. Only then can it have been written to without torch's version
            counters showing it, such as through `.data`.
    """

    model: Any
    tokenizer: Any
    adapter: ArchitectureAdapter
    record: Record
    _is_partial: bool

    def __init__(self, repository: Ledger, record: Record, device: Device, mesh: Any = None) -> None:
        self.repository, self.device, self._mesh = repository, devices.resolve_device(device), mesh
        self.reload(record)

    def move_to(self, record: Record, known_values: Mapping[str, Tensor] | None = None) -> None:
        """Take on a revision, given no changes in memory. `known_values`, by stored name, saves reading them."""
        is_same_state = record.state == self.record.state
        if self._is_partial or not (
            is_same_state or (self.has_original_storage() and self._patch(record, known_values))
        ):
            self.reload(record)
        self.record = record

    def reload(self, record: Record) -> None:
        """Load a revision into a new model object."""
        repository, head = self.repository, self.repository.head
        self._load_directory(repository.folder, head)
        # The directory is verified after it is read, so that a change during the load can't go unseen.
        repository.verify().require()
        if any(later.changes for later in repository.log(repository.head.number - head.number)):
            raise StaleHead(f"{repository.folder} was changed while it was being loaded: try again")
        if record.state != head.state and not self._patch(record, None):
            with tempfile.TemporaryDirectory() as temporary_directory:
                self._load_directory(repository.checkout(Path(temporary_directory) / "model", record), record)
        self.mark_loaded(record)

    def mark_loaded(self, record: Record) -> None:
        """Note that the host's weights are now those of `record`, and attach that revision's grafts."""
        if graft_storage.sync_grafts(self.adapter, self.repository, record):
            self.adapter = create_adapter(self.model)  # Whatever was built on the old adapter lacks these grafts.
        self.record, self.tensors, self._is_partial = record, self.repository.tensors(record), False
        self._shapes = {name: value.shape for name, value in self.model.state_dict().items()}
        self._versions = self._get_versions()

    def read_verified(self, name: str) -> Array:
        """A tensor's stored values. Raises `IntegrityError` unless the model holds them under that name."""
        array, values = self.repository.read(name, self.record), shards.gather_whole(self._views[name].get_values())
        if not torch.equal(to_torch(array).to(values.device), values):
            raise IntegrityError(f"the model in memory doesn't hold the stored values of {name}: open it again")
        return array

    def has_version_changes(self) -> bool:
        """A quick test for writes that torch tracks, such as an optimiser's."""
        return self._versions != self._get_versions()

    def has_original_storage(self) -> bool:
        """False once a host parameter has been replaced, converted or moved to another device."""
        return self._addresses == self._get_addresses()

    def find_changes(self) -> Changes:
        """The tensors in memory that differ from `record`. Those that were added, removed or resized have no pair."""
        if self._is_partial or not (self.is_exposed or self.has_version_changes()):
            return {}
        shapes = {name: value.shape for name, value in self.model.state_dict().items()}
        if restructured := shapes.items() ^ self._shapes.items():
            return {name: TensorPair(None, None) for name, _ in restructured}
        stored = self.tensors | graft_storage.list_graft_tensors(self.repository.state(self.record))
        pairs = {name: TensorPair(stored[name], value) for name, value in self.adapter.export_tensors(stored).items()}
        if not (changes := select_changed(pairs, self._holds_stored_values)):
            self._versions = self._get_versions()
        return changes

    def _holds_stored_values(self, stored: ledger.Tensor, current: Tensor) -> bool:
        if _hash_as_dtype(current, get_torch_dtype(stored.dtype)) == stored.sha256:
            return True
        # `model.float()` rounds float64, and converting a NaN may change its bits.
        if stored.dtype != "F64" and not current.isnan().any():
            return False
        expected = to_torch(self.repository.read(stored.name, self.record, stored.file)).to(current)
        return torch.allclose(current, expected, rtol=0, atol=0, equal_nan=True)

    def _load_directory(self, directory: Path, record: Record) -> None:
        self._is_partial, self.is_exposed = True, False
        try:
            self.model, self.tokenizer = load_model(directory, self.device, self._mesh), load_tokenizer(directory)
        except Exception:
            # A damaged file is a better explanation than the loader's error.
            self.repository.verify().require()
            raise
        self.adapter = create_adapter(self.model)
        self.record, self.tensors = record, self.repository.tensors(record)
        self._views = map_stored_views(self.adapter, self.tensors)
        self._addresses = self._get_addresses()

    def _patch(self, record: Record, known_values: Mapping[str, Tensor] | None) -> bool:
        """Overwrite the parameters that differ in `record`. False, with none overwritten, if anything else differs."""
        tensors, destinations = self.repository.tensors(record), {}
        loaded_names = {
            name for source in self.adapter.get_stored_sources(self.tensors).values() for name in source.names
        }
        for change in self.repository.state(self.record).differences(self.repository.state(record)):
            if change.file.startswith(f"{graft_storage.GRAFTS_PREFIX}/"):
                continue
            name = change.name or ""
            if not (name in self.tensors and (new := tensors.get(name)) and new == change.after):
                return False
            if name not in loaded_names:  # Such as a multi-token prediction layer.
                continue
            values = self._views[name].get_values() if name in self._views else None
            if values is None or (values.shape, values.dtype) != (new.shape, get_torch_dtype(new.dtype)):
                return False
            destinations[name] = values
        self._is_partial = True  # If this is interrupted, the next move reloads.
        for name, destination in destinations.items():
            known = known_values.get(name) if known_values else None
            shards.copy_into(destination, to_torch(self.repository.read(name, record)) if known is None else known)
        self.mark_loaded(record)
        return True

    def _get_versions(self) -> list[tuple[int, int]]:
        return [(parameter.data_ptr(), parameter._version) for parameter in self.model.parameters()]

    def _get_addresses(self) -> list[tuple[int, int]]:
        parameters = self.model.named_parameters()
        graft_prefix = f"{graft_storage.GRAFTS_PREFIX}."
        return [(id(value), value.data_ptr()) for name, value in parameters if not name.startswith(graft_prefix)]


def _hash_as_dtype(values: Tensor, dtype: torch.dtype) -> str | None:
    """The digest that `values` would be stored with in `dtype`, or None if storing would round them."""
    hasher = hashlib.sha256()
    for block in values.reshape(-1).split(_HASH_BLOCK_SIZE):
        rounded = block.to(dtype)
        if dtype != block.dtype and not torch.equal(rounded.to(block.dtype), block):
            return None
        hasher.update(rounded.cpu().view(torch.uint8).numpy().data)
    return hasher.hexdigest()
