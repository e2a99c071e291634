"""The interface of a torch model whose weights are versioned in a ledger."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

import ledger
from ledger import Json, Ledger, Record, map_parallel
from surgery.errors import UncommittedChanges


class TensorPair(NamedTuple):
    """A stored tensor and its counterpart in memory. A side that lacks it has None."""

    stored: ledger.Tensor | None
    current: Tensor | None


Changes = dict[str, TensorPair]


def select_changed(pairs: Mapping[str, TensorPair], is_equal: Callable[[ledger.Tensor, Tensor], bool]) -> Changes:
    """The pairs that lack a side or whose sides differ, compared on all cores."""

    def has_changed(pair: TensorPair) -> bool:
        return pair.stored is None or pair.current is None or not is_equal(pair.stored, pair.current)

    flags = map_parallel(has_changed, list(pairs.values()))
    return {name: pair for (name, pair), changed in zip(pairs.items(), flags, strict=True) if changed}


class VersionedModel(ABC):
    """A model in memory, and the ledger revision that it was loaded from or last committed as.

    Changes in memory are kept until `commit` records them or `sync` discards them. A result that is attributed to a
    revision is computed only after `require_committed`.
    """

    ledger: Ledger
    trains_in_training_mode: ClassVar[bool]
    """Whether `surgery.train` enables dropout and similar layers."""

    @property
    @abstractmethod
    def model(self) -> Any:
        """The torch module."""

    @property
    @abstractmethod
    def record(self) -> Record:
        """The revision that the model holds, apart from uncommitted changes. This reads nothing from the ledger."""

    @abstractmethod
    def find_changes(self) -> Changes:
        """The tensors in memory that differ from `record`, by stored name."""

    @abstractmethod
    def commit_changes(self, changes: Changes, message: str, kind: str, details: Json | None = None) -> Record | None:
        """Record the result of `find_changes`. None if there is nothing to store."""

    @abstractmethod
    def load(self, record: Record, *, discard: bool = True) -> None:
        """Load a revision's weights. `discard=False` asserts that there are no changes to overwrite."""

    @abstractmethod
    def fork(self) -> Self:
        """The model for one arm of a trial: a copy, or this object if copying costs too much memory."""

    @abstractmethod
    def release_fork(self, *, reload: bool = False) -> Changes:
        """Undo in memory what an arm did to its fork. Returns the changes that it made to this model instead.

        With `reload`, also undo changes to modules and hooks.
        """

    @abstractmethod
    def adopt_fork(self, fork: Self) -> None:
        """Take on the modules of the arm that a trial keeps."""

    def get_target(self) -> Record:
        """The revision that the model follows."""
        return self.ledger.head

    def require_writable(self) -> None:  # noqa: B027
        """Raise `UsageError` if the model may not be changed."""

    def commit(self, message: str) -> Record | None:
        """Record the weights as they are in memory.

        Returns:
            The new record, or None if nothing differs.

        Raises:
            StaleHead: The directory's files changed after the model was loaded. The model keeps its weights.
        """
        return self.commit_changes(self.find_changes(), message, "change")

    def sync(self) -> Record:
        """Discard any changes in memory, load the head's weights, and return its record."""
        self.load(self.get_target())
        return self.record

    def follow_head(self) -> Record:
        """Load the head's weights if it has moved, and return its record. Changes in memory are kept.

        Raises:
            UncommittedChanges: The head has moved, and loading it would overwrite changes in memory.
        """
        target = self.get_target()
        if target.state != self.record.state:
            self.require_unchanged()
        self.load(target, discard=False)
        return self.record

    def require_committed(self) -> Record:
        """`follow_head`, but raise `UncommittedChanges` if there are any changes in memory."""
        self.require_unchanged()
        self.load(self.get_target(), discard=False)
        return self.record

    def require_unchanged(self) -> None:
        """Raise `UncommittedChanges` if the weights in memory aren't those of `record`."""
        if changes := self.find_changes():
            raise UncommittedChanges(
                f"{min(changes)} in memory differs from revision {self.record.number}: "
                "record the changes with `commit(message)`, or discard them with `sync()`"
            )
