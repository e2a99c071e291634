"""Find the revision that a GGUF file was made from, and what must be carried into the file to reach another."""

import json
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import ledger
from ledger import IntegrityError, Ledger, Record, Refused, track_progress
from surgery.architectures.construction import load_config
from surgery.errors import Unsupported
from surgery.gguf.base_file import BaseFile
from surgery.gguf.mapping import Layout, NameMap, Sources, list_layouts
from surgery.gguf.quantisation import is_rounded_from
from surgery.models.graft_storage import list_grafts
from surgery.models.loading import load_tokenizer
from surgery.runtime.tensors import to_torch

# Keys of config.json that a save or a training run rewrites, and that a GGUF file's predictions don't depend on.
_VOLATILE_KEYS = ("_name_or_path", "architectures", "dtype", "pad_token_id", "transformers_version", "use_cache")
_TOKENIZER_SECTIONS = ("model", "added_tokens", "normalizer", "pre_tokenizer")


class BaseMismatch(Refused):
    """The GGUF file wasn't made from any revision of this model. Nothing was written."""


@dataclass(frozen=True)
class TensorMapping:
    """How one GGUF tensor is made, at the file's revision and at the exported one."""

    base: Sources
    target: Sources
    layouts: list[Layout]
    """Those that reproduce the file's tensor. There are several only if it is constant or symmetric."""

    @property
    def has_changed(self) -> bool:
        return self.base.value != self.target.value


class BaseMatch:
    """The proof that `file` holds the rounded weights of a revision, in known layouts.

    Attributes:
        base: The oldest revision that every tensor of the file was rounded from.
        mappings: By GGUF name.
    """

    def __init__(self, repository: Ledger, file: BaseFile, target: Record, config: Any) -> None:
        """Raises BaseMismatch, or Unsupported if the change from `base` to `target` isn't one of GGUF tensors."""
        self.file, self.target, self._repository, self._config = file, target, repository, config
        self._names = NameMap(file, config.num_hidden_layers)
        self._layouts: dict[tuple[str, object], list[Layout]] = {}
        self.base = self._find_base()
        old, old_unmapped = self._names.group_sources(repository.tensors(self.base))
        new, new_unmapped = self._names.group_sources(repository.tensors(target))
        known_values = {tensor.value for tensor in old_unmapped}
        if changed := [tensor.name for tensor in new_unmapped if tensor.value not in known_values]:
            raise self._create_change_error(f"{changed[0]} changed, and the file has no such tensor")
        if differing := sorted(old.keys() ^ new.keys()):
            raise self._create_change_error(f"the tensor for {differing[0]} was added or removed")
        if grafts := list_grafts(repository.state(target)):
            raise self._create_change_error(f"llama.cpp can't run the graft {grafts[0]}")
        if setting := _find_changed_setting(repository, self.base, target):
            raise self._create_change_error(f"{setting} changed, which the file holds as metadata")
        self.mappings = {
            name: TensorMapping(old[name], new[name], self._layouts[name, old[name].value]) for name in old
        }

    def read_converted(self, name: str, *, at_base: bool = False) -> Tensor:
        """The float32 values that the converter would give the GGUF tensor `name` at `target`, or at `base`."""
        mapping, shape = self.mappings[name], self.file.tensors[name].shape
        sources, record = (mapping.base, self.base) if at_base else (mapping.target, self.target)
        stored = self._read_sources(sources, record)
        first, *others = (layout.convert(sources, stored, shape) for layout in mapping.layouts)
        if first is None:
            raise self._create_change_error(f"{sources.tensors[0].name} was reshaped")
        if not all(other is not None and torch.equal(first, other) for other in others):
            raise self._create_change_error(f"the file's {name} is too uniform to show how it is laid out")
        return first

    def _find_base(self) -> Record:
        reasons = {}
        for record in self._iter_candidates():
            try:
                reason = self._find_mismatch(record)
            except IntegrityError as error:  # Such as a revision that was pruned, or that a revoked key signed.
                reason = str(error)
            if reason is None:
                return record
            reasons[record.number] = reason
        number = min(reasons)
        raise BaseMismatch(
            f"{self.file.path} matches no revision of {self._repository.folder}: it is of another model, or its "
            f"converter transformed tensors in an unknown way. At revision {number}, {reasons[number]}"
        )

    def _iter_candidates(self) -> Iterator[Record]:
        """The first record of each state, oldest first."""
        states = set()
        for record in sorted(self._repository.log(), key=lambda record: record.number):
            if record.state not in states:
                states.add(record.state)
                yield record

    def _find_mismatch(self, record: Record) -> str | None:
        """Why the file isn't of `record`, or None if it is."""
        sources, _ = self._names.group_sources(self._repository.tensors(record))
        if extra := [name for name in self._names.weight_names if name not in sources]:
            return f"no stored tensor corresponds to {extra[0]}"
        if missing := [name for name in sources if name not in self.file.tensors]:
            return f"the file lacks {missing[0]}"
        # Tensors that were compared for an earlier candidate cost nothing, and small ones little.
        keys = [(name, sources[name].value) for name in sources]
        keys.sort(key=lambda key: (key not in self._layouts, self.file.tensors[key[0]].size))
        total_size = sum(self.file.tensors[name].size for name in sources)
        with track_progress(f"Comparing with revision {record.number}", total_size, "B") as advance:
            for name, value in keys:
                if (name, value) not in self._layouts:
                    self._layouts[name, value] = self._prove_layouts(name, sources[name], record)
                if not self._layouts[name, value]:
                    return f"{name} wasn't rounded from {sources[name].tensors[0].name}"
                advance(self.file.tensors[name].size)
        return None

    def _prove_layouts(self, name: str, sources: Sources, record: Record) -> list[Layout]:
        dtype, shape = self.file.tensors[name][:2]
        stored, rounded = self._read_sources(sources, record), self.file.read_values(name)
        return [
            layout
            for layout in list_layouts(name, shape, self._config)
            if (values := layout.convert(sources, stored, shape)) is not None
            and is_rounded_from(values, rounded, dtype)
        ]

    def _read_sources(self, sources: Sources, record: Record) -> list[Tensor]:
        return [to_torch(self._repository.read(tensor.name, record, tensor.file)) for tensor in sources.tensors]

    def _create_change_error(self, cause: str) -> Unsupported:
        return Unsupported(
            f"can't carry the change from revision {self.base.number} to {self.target.number} into {self.file.path}: "
            f"{cause}. Convert the model with llama.cpp instead"
        )


def _find_changed_setting(repository: Ledger, base: Record, target: Record) -> str | None:
    """What differs in the loaded config or tokenizer. Saving a model again rewrites their files to no effect."""
    differences = repository.state(base).differences(repository.state(target))
    if not any(_is_settings_file(difference.file) for difference in differences):
        return None
    old, new = (_read_settings(repository, record) for record in (base, target))
    return next((key for key in sorted(old | new) if old.get(key) != new.get(key)), None)


def _is_settings_file(path: str) -> bool:
    return "/" not in path and path.endswith((".json", ".jinja", ".model", ".txt")) and not ledger.is_index(path)


def _read_settings(repository: Ledger, record: Record) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        for path in filter(_is_settings_file, repository.state(record).files):
            Path(directory, path).write_bytes(repository.read_file(path, record))
        config, tokenizer = load_config(directory).get_text_config().to_dict(), load_tokenizer(directory)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    sections = json.loads(backend.to_str()) if backend else {"model": tokenizer.get_vocab()}
    return {
        **{f"{key} in config.json": value for key, value in config.items() if key not in _VOLATILE_KEYS},
        "the tokenizer": [tokenizer.eos_token_id, tokenizer.bos_token_id, *map(sections.get, _TOKENIZER_SECTIONS)],
        "the chat template": tokenizer.chat_template,
    }
