"""Opens an adapter, and groups its tensors by the module that they adapt."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from ledger import Donor, FormatError, StrPath, UsageError
from surgery.errors import Unsupported
from surgery.merging.adapters.config import CONFIG_NAME

WEIGHTS_NAME = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_B.bias": "bias",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_LORA_KEY = re.compile(rf"(.+?)((?:\.base_layer)*)\.({'|'.join(map(re.escape, _ROLES))})")
_TOKENS_KEY = re.compile(r"(.+)\.token_adapter\.trainable_tokens_delta")
_WRAPPER = re.compile(r"\.(?:base_layer|token_adapter|original_module|modules_to_save)(?=\.)")


@dataclass
class LoraModule:
    """The names of one module's LoRA tensors, by role: `A`, `B`, `bias` and `magnitude`.

    PEFT nests one wrapper for each targeted parameter of a module, and `depth` counts them from the outermost.
    """

    path: str
    depth: int
    keys: dict[str, str] = field(default_factory=dict)

    @property
    def is_embedding(self) -> bool:
        return self.keys["A"].endswith("lora_embedding_A")


@dataclass
class AdapterKeys:
    """An adapter's tensor names, by what they hold."""

    modules: list[LoraModule]
    saved: dict[str, list[str]]
    """Whole tensors, by the name of the parameter. A wrapped module may have been saved under several names."""
    tokens: dict[str, str]
    """Trainable rows, by module path."""

    def list_parameter_names(self) -> dict[str, str]:
        """The parameters that the adapter refers to, each with one adapter tensor, if every target is a module."""
        return (
            {f"{module.path}.weight": module.keys["A"] for module in self.modules}
            | {f"{path}.weight": key for path, key in self.tokens.items()}
            | {name: keys[0] for name, keys in self.saved.items()}
        )


def open_adapter(source: StrPath) -> Donor:
    """Locate a PEFT adapter, and download it if it is on the Hub.

    Args:
        source: A directory, or a Hub id (`org/name` or `org/name@commit`).

    Returns:
        The adapter's files and tensors.

    Raises:
        UsageError: `source` can't be found, or isn't an adapter in safetensors.
    """
    adapter = Donor(source)
    if not (adapter.folder / CONFIG_NAME).is_file():
        raise UsageError(f"{source} isn't a PEFT adapter: it has no {CONFIG_NAME}")
    if not (adapter.folder / WEIGHTS_NAME).is_file():
        raise FormatError(
            f"{source} has no {WEIGHTS_NAME}, and adapter_model.bin is a pickle, which is never loaded. If you trust "
            "it, load it with PEFT and call `save_pretrained`, which writes safetensors"
        )
    if other_files := {spec.file for spec in adapter.tensor_specs.values()} - {WEIGHTS_NAME}:
        raise UsageError(f"{source} also holds a model ({min(other_files)}): move the adapter to its own directory")
    return adapter


def parse_keys(keys: Iterable[str]) -> AdapterKeys:
    """Group tensor names. Raises `FormatError` for an incomplete pair of factors, or for no tensors at all."""
    modules: dict[tuple[str, int], LoraModule] = {}
    saved, tokens = defaultdict(list), {}
    for key in sorted(keys):
        name = key.removeprefix(KEY_PREFIX)
        if match := _LORA_KEY.fullmatch(name):
            location = match[1], match[2].count(".")
            roles = modules.setdefault(location, LoraModule(*location)).keys
            if roles.setdefault(_ROLES[match[3]], key) != key:
                raise FormatError(f"the adapter holds both {key} and {roles[_ROLES[match[3]]]}")
        elif match := _TOKENS_KEY.fullmatch(name):
            tokens[match[1]] = key
        elif ".lora_" in name:
            raise Unsupported(f"the adapter's tensor {key} isn't a LoRA or DoRA tensor as `save_pretrained` names them")
        else:
            saved[_WRAPPER.sub("", name)].append(key)
    for module in modules.values():
        if missing := {"A", "B"} - module.keys.keys():
            raise FormatError(f"the adapter has {min(module.keys.values())} without lora_{min(missing)}")
    if not (modules or saved or tokens):
        raise FormatError(f"{WEIGHTS_NAME} holds no tensors")
    return AdapterKeys(list(modules.values()), dict(saved), tokens)
