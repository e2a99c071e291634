"""Any torch model of the user's own, with its `state_dict` in a ledger."""

import copy
from pathlib import Path
from typing import Self

from torch import Tensor, nn

import ledger
from ledger import Json, Ledger, Record, Revision, StrPath, UsageError, array_to_bytes, compute_sha256
from surgery.models.versioned import Changes, TensorPair, VersionedModel, select_changed
from surgery.runtime.tensors import to_torch

_WEIGHTS_FILE = "model.safetensors"


class Specimen(VersionedModel):
    """A tracked torch module. The ledger holds its tensors and never its code, so the caller supplies the module.

    `commit(message)` records the module as it is, with any submodules that it has gained or lost.
    """

    trains_in_training_mode = True

    def __init__(self, repository: Ledger, model: nn.Module, record: Record) -> None:
        self.ledger, self._model, self._record = repository, model, record

    def __repr__(self) -> str:
        return f"Specimen({str(self.ledger.folder)!r}, {type(self.model).__name__}, revision {self.record.number})"

    @classmethod
    def create(cls, folder: StrPath, model: nn.Module) -> Self:
        """Start a tracked directory from the current weights of `model`.

        Raises:
            UsageError: `folder` exists and isn't empty.
        """
        with ledger.create(folder, f"Start from a {type(model).__name__}") as change:
            for name, value in model.state_dict().items():
                change.put(name, value, _WEIGHTS_FILE)
        return cls(ledger.open(folder), model, change.record)

    @classmethod
    def open(cls, folder: StrPath, model: nn.Module, rev: Revision = None) -> Self:
        """Load the weights of revision `rev`, by default the head, into `model`.

        Raises:
            UsageError: `folder` isn't tracked, or its tensors' names or shapes aren't those of `model`.
        """
        repository = ledger.open(Path(folder))
        repository.recover()
        specimen = cls(repository, model, repository.record(rev))
        specimen.load(specimen.record)
        return specimen

    @property
    def model(self) -> nn.Module:
        return self._model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._model = model

    @property
    def record(self) -> Record:
        return self._record

    def find_changes(self) -> Changes:
        def is_equal(stored: ledger.Tensor, current: Tensor) -> bool:
            data, dtype, shape = array_to_bytes(current)
            return (dtype, shape, compute_sha256(data)) == stored.value

        stored, current = self.ledger.tensors(self.record), self.model.state_dict()
        pairs = {name: TensorPair(stored.get(name), current.get(name)) for name in {**stored, **current}}
        return select_changed(pairs, is_equal)

    def commit_changes(self, changes: Changes, message: str, kind: str, details: Json | None = None) -> Record | None:
        if not changes:
            return None
        with self.ledger.change(message, kind=kind, details=details, base=self.record) as change:
            for name, (_, current) in changes.items():
                if current is None:
                    change.remove(name)
                else:
                    change.put(name, current, _WEIGHTS_FILE)
        self._record = change.record
        return change.record

    def load(self, record: Record, *, discard: bool = True) -> None:
        if discard or record.state != self.record.state:
            stored, current = self.ledger.tensors(record), self.model.state_dict()
            for name in sorted(stored.keys() | current.keys()):
                if name not in stored or name not in current or stored[name].shape != current[name].shape:
                    raise UsageError(f"revision {record.number} and the model differ in structure, at {name}")
            self.model.load_state_dict({name: to_torch(self.ledger.read(name, record)) for name in stored})
        self._record = record

    def fork(self) -> Self:
        return type(self)(self.ledger, copy.deepcopy(self.model), self.record)

    def release_fork(self, *, reload: bool = False) -> Changes:
        return self.find_changes()

    def adopt_fork(self, fork: Self) -> None:
        self._model, self._record = copy.deepcopy(fork.model), fork.record
