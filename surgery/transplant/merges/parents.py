"""The models that a merge config names, each with its adapter folded in."""

__lazy_modules__ = [
    "surgery.merging.adapters.planning",
    "surgery.merging.adapters.reading",
    "surgery.merging.adapters.updates",
]

import copy
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import ledger
from ledger import UsageError
from surgery.errors import reject_peft_adapter
from surgery.merging.adapters.planning import plan_updates
from surgery.merging.adapters.reading import open_adapter
from surgery.merging.adapters.updates import apply_update
from surgery.merging.config import ModelPath, ModelReference
from surgery.transplant.draft import Draft
from surgery.transplant.expressions import Computed, Operation, Stored

FOLD_ADAPTER = Operation("adapter", lambda expression, arrays, _: apply_update(expression.settings["update"], *arrays))

TOKENIZER_FILE = re.compile(
    r"tokenizer(_config)?\.json|tokenizer\.model.*|vocab\.(json|txt)|merges\.txt|special_tokens_map\.json"
    r"|added_tokens\.json|chat_template\.(jinja|json)|additional_chat_templates/.*|[^/]*\.(model|spm|tiktoken)"
)


class Parent(Draft):
    """An input of a merge.

    Attributes:
        origins: The public names of the model and of its adapter.
        changed_files: The contents of each file that differs from the donor's, or None for one that is removed.
    """

    def __init__(self, donor: ledger.Donor, adapter: ledger.Donor | None) -> None:
        super().__init__(donor)
        reject_peft_adapter(self.name, donor.files)
        if not self.tensors:
            raise UsageError(f"{self.name} has no weights in safetensors format")
        self.origins = [donor.origin]
        self.changed_files: dict[str, bytes | None] = {}
        if adapter:
            self._fold_adapter(adapter)

    def _fold_adapter(self, adapter: ledger.Donor) -> None:
        plan, stored = plan_updates(self.donor, adapter), self.export_tensors()
        self.name, self.changed_files = f"{self.name}+{adapter.name}", dict(plan.files)
        self.origins.append(adapter.origin)
        if config_json := self.changed_files.get("config.json"):
            self.config = json.loads(config_json)
        if self.config.get("tie_word_embeddings") is False:
            self.tensors, self.tied_embedding, self.tied_head = dict(stored), None, None
        for name, update in plan.updates.items():
            if name != self.tied_head:
                factors = (Stored(*adapter.tensor_specs[key][1:], adapter, key) for key in update.inputs)
                operands = stored[update.base], *factors
                self.tensors[name] = Computed(
                    update.dtype, update.shape, FOLD_ADAPTER, {"update": update.settings}, operands
                )

    def read_files(self, pattern: re.Pattern[str]) -> dict[str, bytes]:
        """The files without weights whose paths match."""
        unchanged = (path for path in self.donor.companions if path not in self.changed_files)
        files = {path: self.donor.read_file(path) for path in unchanged if pattern.fullmatch(path)}
        return files | {p: data for p, data in self.changed_files.items() if data is not None and pattern.fullmatch(p)}

    def copy(self) -> Self:
        """A draft that can be changed without changing this one."""
        result = copy.copy(self)
        result.tensors, result.config = dict(self.tensors), copy.deepcopy(self.config)
        result._renamed_tensors = {}
        return result


class ParentRegistry:
    """Opens each model once, however the config spells it. A path is relative to the working directory or to `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._donors: dict[tuple[str, str | None], ledger.Donor] = {}
        self._parents: dict[tuple[object, ...], Parent] = {}

    def __iter__(self) -> Iterator[Parent]:
        return iter(self._parents.values())

    def open_parent(self, reference: ModelReference) -> Parent:
        model: str | ModelPath
        adapter: str | ModelPath | None
        if not isinstance(reference, str):
            model, adapter = reference.model, reference.lora
        elif self._find_directory(reference):
            model, adapter = reference, None
        else:
            model, _, adapter = reference.partition("+")
        location = self._resolve_location(model)
        if location not in self._donors:
            self._donors[location] = ledger.Donor(*location)
        donor, adapter_donor = self._donors[location], None
        if adapter:
            source, revision = self._resolve_location(adapter)
            adapter_donor = open_adapter(source) if revision is None else ledger.Donor(source, revision)
        key = tuple((item.folder, item.origin) for item in (donor, adapter_donor) if item)
        if key not in self._parents:
            self._parents[key] = Parent(donor, adapter_donor)
        return self._parents[key]

    def _resolve_location(self, model: str | ModelPath) -> tuple[str, str | None]:
        """The arguments of `ledger.Donor`. A revision is the ledger's for a directory, and the Hub's otherwise."""
        path, revision = (model.strip(), None) if isinstance(model, str) else (model.path, model.revision)
        if isinstance(model, str) and "@" in path and not self._find_directory(path):
            path, _, revision = path.rpartition("@")
        if directory := self._find_directory(path):
            return directory, revision
        if not path or path.startswith((".", "~", "/")):
            raise UsageError(f"there is no directory {path!r}, from the working directory or from the config's")
        return f"{path}@{revision}" if revision else path, None

    def _find_directory(self, path: str) -> str | None:
        candidates = (os.path.join(root, os.path.expanduser(path)) for root in ("", self._root)) if path else ()
        return next((os.path.realpath(candidate) for candidate in candidates if os.path.isdir(candidate)), None)
