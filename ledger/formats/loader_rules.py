"""Which files of a model directory a loader reads. No other module decides that, and this one does no I/O of its own.

The rules follow `from_pretrained` in transformers 5.27, and cover the layouts of PEFT, diffusers and
sentence-transformers. A *component* is a directory that a loader is pointed at: the root, which is "", or a
subdirectory that a file in the root names.
"""

import json
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import Any

from ledger.errors import FormatError

WEIGHTS_NAME = "model.safetensors"
WEIGHTS_INDEX_NAME = "model.safetensors.index.json"
CONFIG_NAME = "config.json"
ADAPTER_CONFIG_NAME = "adapter_config.json"

FileReader = Callable[[str], bytes | bytearray | memoryview]

_OLDEST_TRANSFORMERS = (5, 27)
_ENTRY = re.compile(
    r"(?:\w+_)?model(?:\.\w+)?\.(?P<format>bin|safetensors)|.*\.(?P<indexed>bin|safetensors)\.index(?:\.\w+)?\.json"
)
# In the order of a loader's preference.
_DEFAULT_ENTRIES = (
    *(WEIGHTS_NAME, WEIGHTS_INDEX_NAME),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
)
_RANK_SHARD = re.compile(r"shard-[0-9]{5}-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_COMPONENT_FILE = re.compile(
    r"""
      .*\.(safetensors|jinja|model|spm|tiktoken|tokenizer) | (\w+_)?model([.-].*)?\.bin | .*\.index(\.\w+)?\.json
    | (config|tokenizer)(\..*)?\.json | tokenizer\.model.* | .*vocab.*\.(json|txt) | (merges|dict)\.txt | bpe\.codes
    | (adapter|audio_tokenizer|decision|generation|judge|(video_)?preprocessor|processor|quantize|scheduler
        |sentence_bert|tokenizer)_config\.json
    | (added_tokens|byte_maps|calibration|chat_template|config_sentence_transformers|emoji|model_index|modules
        |normalizer|params|special_tokens_map|tekken|word_pronunciation|word_shape)\.json
    """,
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
_CONFIGS_WITH_CODE = (CONFIG_NAME, "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
# The loader replaces these keys of tokenizer_config.json with its own paths. Old checkpoints hold stale values.
_OVERRIDDEN_KEYS = re.compile("(added_tokens|special_tokens_map|tokenizer|tokenizer_config|chat_template)_file")


def is_index(path: str) -> bool:
    """Whether `path` is named like the index of a sharded safetensors checkpoint."""
    match = _ENTRY.fullmatch(path.rpartition("/")[2])
    return match is not None and match["indexed"] == "safetensors"


def get_entry_rank(path: str) -> int | None:
    """A loader's preference for starting from this file, 0 first. None if no loader starts from it."""
    if is_rank_shard(path):
        return 0
    match = _ENTRY.fullmatch(path.rpartition("/")[2])
    if match is None:
        return None
    return 2 * ("bin" in match.groups()) + (match["indexed"] is not None)


def is_rank_shard(path: str) -> bool:
    """Whether `path` is part of a distributed checkpoint, which makes transformers read every checkpoint file."""
    return _RANK_SHARD.fullmatch(posixpath.basename(path)) is not None


def _resolve(directory: str, name: str) -> str:
    return posixpath.normpath(posixpath.join(directory, name))


def _select_strings(value: object) -> list[str]:
    return [item for item in value if isinstance(item, str)] if isinstance(value, list | dict) else []


class LoaderRules:
    """The rules, applied to the relative `paths` of one directory or revision. `read` returns a file's bytes."""

    def __init__(self, paths: Collection[str], read: FileReader) -> None:
        self.paths, self._read = paths, read
        self._documents: dict[str, Any] = {}

    def _parse(self, path: str) -> Any:
        if path not in self._documents:
            try:
                self._documents[path] = json.loads(bytes(self._read(path))) if path in self.paths else None
            except (ValueError, RecursionError):
                self._documents[path] = None  # No loader gets past this file, so it redirects none.
        return self._documents[path]

    def read_config(self, path: str) -> dict[str, Any]:
        """The JSON object in `path`. Empty if the file is absent or holds something else."""
        document = self._parse(path)
        return document if isinstance(document, dict) else {}

    @cached_property
    def components(self) -> list[str]:
        modules = self._parse("modules.json")
        entries = [entry for entry in modules if isinstance(entry, dict)] if isinstance(modules, list) else []
        named = _select_strings([entry.get("path") for entry in entries])
        named += [name for name, value in self.read_config("model_index.json").items() if isinstance(value, list)]
        return sorted({"", *(_resolve("", name) for name in named)} - {"."})

    def is_read(self, path: str) -> bool:
        """Whether a loader that is pointed at the root can read `path`, if that file exists."""
        directory, name = posixpath.split(path)
        if path in self.references or path.startswith(("additional_chat_templates/", "custom_generate/")):
            return True
        if directory not in self.components and not _is_processor_directory(directory):
            return False
        return _COMPONENT_FILE.fullmatch(name) is not None or (name.endswith(".py") and self._has_code(directory))

    def may_enter(self, directory: str) -> bool:
        """Whether `is_read` can hold for a path under `directory`."""
        targets = (*self.components, *self.references, "additional_chat_templates", "custom_generate")
        return _is_processor_directory(directory) or any(f"{path}/".startswith(f"{directory}/") for path in targets)

    def _has_code(self, directory: str) -> bool:
        configs = (*self._list_configs(directory), *(_resolve(directory, name) for name in _CONFIGS_WITH_CODE))
        return "model_index.json" in self.paths or any("auto_map" in self.read_config(path) for path in configs)

    @cached_property
    def references(self) -> dict[str, str]:
        """Each path that a config or an index sends a loader to, with the file that names it."""
        return {target: source for directory in self.components for target, source in self._iter_references(directory)}

    def _iter_references(self, directory: str) -> Iterator[tuple[str, str]]:
        config, tokenizer_config = _resolve(directory, CONFIG_NAME), _resolve(directory, "tokenizer_config.json")
        for source, key in ((config, "configuration_files"), (tokenizer_config, "fast_tokenizer_files")):
            for name in _select_strings(self.read_config(source).get(key)):
                yield _resolve(directory, name), source
        indexes = [_resolve(directory, name) for name in _DEFAULT_ENTRIES]
        for source in self._list_configs(directory):
            if entry := self._get_configured_entry(source, directory):
                indexes.append(entry)
                yield entry, source
        for index in filter(is_index, indexes):
            weight_map = self.read_config(index).get("weight_map")
            for name in set(_select_strings(list(weight_map.values()) if isinstance(weight_map, dict) else None)):
                yield _resolve(directory, name), index

    def find_external_paths(self, directory: str) -> list[str]:
        """The keys of tokenizer_config.json whose values a tokenizer may open relative to the working directory."""
        config = self.read_config(_resolve(directory, "tokenizer_config.json"))
        keys = ["init_inputs"] if _select_strings(config.get("init_inputs")) else []
        for key, value in config.items():
            if not (value and isinstance(value, str)) or _OVERRIDDEN_KEYS.fullmatch(key):
                continue
            # A tokenizer class takes its own files from the directory, whatever path was saved for them.
            local_files = (_resolve(directory, posixpath.basename(value)), _resolve(directory, "tokenizer.json"))
            if key in ("vocab", "merges", "gguf_file") or (
                key.endswith("_file") and not any(path in self.paths for path in local_files)
            ):
                keys.append(key)
        return keys

    def list_external_models(self) -> list[str]:
        """The other repositories from which a loader takes code or an audio tokenizer."""
        configs = [self.read_config(name) for name in (*_CONFIGS_WITH_CODE, "audio_tokenizer_config.json")]
        names = []
        for config in configs:
            for section in (config, config.get("audio_tokenizer")):
                names += [section.get("audio_tokenizer_name_or_path")] if isinstance(section, dict) else []
            names += re.findall(r'"([\w.-]+/[\w.-]+?)--', json.dumps(config.get("auto_map")))
        return sorted(set(_select_strings(names)))

    def _list_configs(self, directory: str) -> list[str]:
        """The configs that a supported transformers can select, starting with that of the oldest release."""
        selected = CONFIG_NAME
        later: list[str] = []
        names = _select_strings(self.read_config(_resolve(directory, CONFIG_NAME)).get("configuration_files"))
        versions = {match[1]: name for name in names if (match := re.fullmatch(r"config\.(.+)\.json", name))}
        for version in sorted(versions):  # As text, which is how transformers sorts them.
            numbers = [int(digits) for digits in re.findall(r"\d{1,9}", version)]
            if later or numbers > [*_OLDEST_TRANSFORMERS, 0]:
                later.append(versions[version])
            else:
                selected = versions[version]
        return [_resolve(directory, name) for name in (selected, *later)]

    def _get_configured_entry(self, config: str, directory: str) -> str | None:
        name = self.read_config(config).get("transformers_weights")
        return _resolve(directory, name) if isinstance(name, str) else None

    def list_configured_entries(self, directory: str = "") -> list[str | None]:
        """The distinct values of `transformers_weights` in the selectable configs. None stands for its absence."""
        entries = (self._get_configured_entry(config, directory) for config in self._list_configs(directory))
        return list(dict.fromkeys(entries))

    def find_entry(self, directory: str = "") -> str | None:
        """The safetensors file or index from which the component's weights are loaded."""
        defaults = (_resolve(directory, name) for name in _DEFAULT_ENTRIES)
        return self.list_configured_entries(directory)[0] or next((p for p in defaults if p in self.paths), None)

    def get_shard_directory(self, index: str) -> str:
        """Shard names are relative to the component whose config names `index`, wherever the index itself is."""
        owners = (directory for directory in self.components if index in self.list_configured_entries(directory))
        return next(owners, posixpath.dirname(index))

    def list_shards(self, index: str) -> list[str]:
        weight_map = self.read_config(index).get("weight_map")
        if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
            raise FormatError(f"{index} isn't a JSON object with a weight_map from tensors to files")
        directory = self.get_shard_directory(index)
        return sorted({_resolve(directory, name) for name in set(weight_map.values())})

    def list_weight_files(self, directory: str = "") -> list[str]:
        """The files from which the component's weights are loaded by default. Some may be absent from `paths`."""
        siblings = [p for p in self.paths if p.endswith(".safetensors") and posixpath.dirname(p) == directory]
        if any(map(is_rank_shard, siblings)):
            return siblings
        if (entry := self.find_entry(directory)) is None:
            return [path for path in siblings if posixpath.basename(path) == "adapter_model.safetensors"]
        return self.list_shards(entry) if is_index(entry) and entry in self.paths else [entry]

    @property
    def is_adapter_only(self) -> bool:
        """Whether the directory holds a PEFT adapter without the weights that it applies to."""
        return ADAPTER_CONFIG_NAME in self.paths and self.find_entry() is None


def _is_processor_directory(directory: str) -> bool:
    """A processor loads each further tokenizer or image processor from a subdirectory named after its attribute."""
    return re.fullmatch(r"\w*(tokenizer|processor|feature_extractor)\w*", directory) is not None


def sort_for_install(paths: Iterable[str]) -> list[str]:
    """The order in which files may appear without a loader finding a model that isn't whole."""
    return sorted(paths, key=lambda path: (-1 if (rank := get_entry_rank(path)) is None else rank, path))
