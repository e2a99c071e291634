"""The interface of a recipe's steps."""

import os
from abc import ABCMeta, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct, field

from surgery.transplant.draft import Draft
from surgery.transplant.expressions import Operation

Seed = Annotated[int, Meta(ge=0, lt=2**53)]


class StepContext(NamedTuple):
    draft: Draft
    """The model that the step changes."""
    get_donor: Callable[[str | None], Draft]
    """The donor with a name from `[donors]`. None gives `draft`."""
    root: Path
    """The directory that the recipe's paths are relative to."""


def resolve_recipe_path(root: Path, path: str) -> Path:
    # `Path.expanduser` would raise on a name such as `~old`.
    return root / os.path.expanduser(path)


class _StepMeta(msgspec.StructMeta, ABCMeta):
    pass


class Step(Struct, metaclass=_StepMeta, tag_field="op", forbid_unknown_fields=True, omit_defaults=True, frozen=True):
    """One entry of `steps`. A subclass's `tag` is its `op`, and its fields are the keys that a recipe may use.

    To add a step, subclass this, list the class in `registry.STEPS`, and add an example of it to
    tests/surgery/transplant/test_steps.py. Trials sign a recipe's fields, so a released step keeps their names.
    """

    operations: ClassVar[tuple[Operation, ...]] = ()
    """Those of the `Computed` expressions that the step creates."""
    changes_stack: ClassVar[bool] = False
    """Whether layers may be added, removed or reordered."""

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)

    @abstractmethod
    def apply(self, context: StepContext) -> None:
        """Replace expressions in `context.draft.tensors`, and update its config to match. This writes no file.

        Raises:
            UsageError: The step doesn't fit the model or the donor.
        """

    def to_json(self) -> dict[str, Any]:
        """The fields for the record, which is public and so must hold no path."""
        fields = dict(msgspec.to_builtins(self))
        return fields | ({"table": Path(fields["table"]).name} if "table" in fields else {})


class DonorStep(Step, kw_only=True, frozen=True):
    """A step that copies from a donor."""

    donor: str | None = field(name="from", default=None)
    """By default the model itself, as the earlier steps have left it."""
    cast: bool = False
    """Convert tensors of another dtype. The result is then measured, not certified."""
