"""Second copies of the weights, such as consolidated.safetensors or pytorch_model.bin, which other loaders read.

A change reaches only the files that transformers loads. So that no new revision holds copies that disagree, a record
that changes those weights removes each copy that it leaves unchanged. The store keeps it, and a rollback restores it.
"""

import posixpath
import re
from collections.abc import Callable

from ledger.core.state import State
from ledger.errors import FormatError
from ledger.formats.loader_rules import LoaderRules, is_index

# Relative to the component. Directories are the ones that Hub repositories use for exports.
_COPY = re.compile(
    r"""
      (consolidated|(diffusion_)?pytorch_model|adapter_model|tf_model|flax_model|diffusion_flax_model|rust_model
        |openvino_model|model)([.-][^/]*)?\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot)(\.index(\.\w+)?\.json)?
    | [^/]*\.(gguf|onnx|onnx_data|onnx\.data|tflite)
    | (original|onnx|openvino|coreml|metal|gguf)/.*
        \.(safetensors(\.index\.json)?|bin|pt|pth|gguf|onnx|onnx_data(_\d+)?|onnx\.data|mlmodel)
    """,
    re.VERBOSE,
)
_VARIANT = re.compile(r"model\.\w+(-\d+-of-\d+)?\.safetensors$")


def has_copy_name(path: str, directory: str = "") -> bool:
    """Whether `path` is named like a serialization of the weights of the component `directory`."""
    prefix = f"{directory}/" if directory else ""
    return path.startswith(prefix) and _COPY.fullmatch(path.removeprefix(prefix)) is not None


def _collect_values(state: State, paths: list[str]) -> dict[str, object]:
    files = (state.files[path] for path in paths if path in state.files)
    return {name: tensor.value for file in files for name, tensor in file.tensors.items()}


def _is_adapter(path: str) -> bool:
    return posixpath.basename(path).startswith("adapter_model")


def find_copies(state: State, rules: LoaderRules, directory: str) -> list[str]:
    """The files that hold the component's weights again, with their indexes."""
    loaded = rules.list_weight_files(directory)
    if not loaded:
        return []
    copies, entry = [], rules.find_entry(directory)
    for path, file in state.files.items():
        if path in loaded or path == entry or _is_adapter(path) != _is_adapter(loaded[0]):
            continue
        if is_index(path) and set(rules.list_shards(path)) <= set(loaded):
            continue  # MLX writes an index for a single file.
        is_sibling = posixpath.dirname(path) == directory and path.endswith(".safetensors")
        if has_copy_name(path, directory) or (
            is_sibling and file.tensors and file.tensors.keys() <= _collect_values(state, loaded).keys()
        ):
            copies.append(path)
    indexes = [path for path in state.files if is_index(path) and path != entry and path not in copies]
    return copies + [index for index in indexes if not set(rules.list_shards(index)).isdisjoint(copies)]


def drop_stale_copies(before: State, after: State, get_rules: Callable[[State], LoaderRules]) -> State:
    """`after`, less the copies that the step from `before` leaves outdated.

    Raises:
        FormatError: The step writes a copy that disagrees with the loaded weights, so either one may be the stale one.
    """
    rules = get_rules(after)
    changed = {p for p, file in after.files.items() if p not in before.files or before.files[p].digest != file.digest}
    stale: set[str] = set()
    for directory in rules.components:
        if not (copies := find_copies(after, rules, directory)):
            continue
        loaded = rules.list_weight_files(directory)
        values = _collect_values(after, loaded)
        weights_changed = values != _collect_values(before, get_rules(before).list_weight_files(directory))
        written = sorted(changed.intersection(copies), key=lambda path: (not is_index(path), path))
        for path in written:
            rewritten = path in before.files and not is_index(path)
            weights_unchanged = bool(before.files) and not weights_changed
            # A new index beside an old single file is what `save_pretrained(max_shard_size=...)` leaves.
            shadowed = is_index(path) and path.removesuffix(".index.json") in loaded
            conflicts = (
                _collect_values(after, rules.list_shards(path)) != values
                if shadowed
                else _has_conflicting_values(after, path, values)
            )
            if conflicts or (weights_unchanged and (rewritten or shadowed)):
                entry = rules.find_entry(directory) or loaded[0]
                raise FormatError(
                    f"transformers loads {entry}, and a second copy of the weights was saved beside it in "
                    f"{', '.join(written[:3])}{', ...' * (len(written) > 3)}. If {entry} is stale, remove it; "
                    "otherwise remove those files"
                )
        if weights_changed:
            stale.update(path for path in copies if path not in changed)
    # An index goes with its shards. A copy that was saved again often has the same index as before.
    indexes = set(filter(is_index, after.files)) if stale else set()
    stale = (stale - indexes) | {index for index in indexes if not stale.isdisjoint(rules.list_shards(index))}
    return State(file for path, file in after.files.items() if path not in stale) if stale else after


def _has_conflicting_values(state: State, path: str, values: dict[str, object]) -> bool:
    """Only tensors of the same name can be compared. A named variant, such as fp16 or non_ema, differs on purpose."""
    if _VARIANT.search(path):
        return False
    tensors = state.files[path].tensors
    return tensors.keys() <= values.keys() and any(values[name] != tensor.value for name, tensor in tensors.items())
