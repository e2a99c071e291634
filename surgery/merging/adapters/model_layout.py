"""The layout according to transformers, for checkpoints whose tensors are renamed or fused when they are loaded."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import core_model_loading as loading
from transformers.pytorch_utils import Conv1D

from surgery.architectures.construction import load_config
from surgery.architectures.stored_names import map_stored_names
from surgery.merging.adapters.layout import Layout, Parameter, ParameterKind, Placement, Shapes, Tie

_CONSTRUCTION_ERRORS = (OSError, StrictDataclassError, TypeError, ValueError)


def iter_meta_models(config_json: bytes) -> Iterator[Any]:
    """The models that an adapter may wrap, on the meta device: the class that was saved, then the causal LM."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "config.json").write_bytes(config_json)
        try:
            config = load_config(directory)
        except _CONSTRUCTION_ERRORS:
            return
    saved_class: Any = getattr(transformers, (config.architectures or [""])[0], None)
    constructors = [transformers.AutoModelForCausalLM.from_config]
    if isinstance(saved_class, type) and issubclass(saved_class, transformers.PreTrainedModel):
        constructors.insert(0, saved_class._from_config)  # type: ignore[attr-defined]
    for index, constructor in enumerate(constructors):
        model = None
        with suppress(*_CONSTRUCTION_ERRORS), torch.device("meta"):
            is_auto_class = index == len(constructors) - 1
            model = constructor(config, **({"trust_remote_code": False} if is_auto_class else {}))
        if model is not None:
            yield model


def build_layout(model: Any, shapes: Shapes) -> Layout:
    """Map stored tensors to the parameters of `model`. One that a loader converts in another way is left out."""
    state = model.state_dict(keep_vars=True)
    sources, tie, parameters = map_stored_names(model, shapes), _find_tie(model, state), {}
    for name, value in state.items():
        shape, source = tuple(value.shape), sources.get(name)
        placements = _list_placements(source.operations, source.groups, shape, shapes) if source else []
        if placements or (tie and name == tie.head):
            parameters[name] = Parameter(shape, _get_kind(model, name, shape), tuple(placements))
    return Layout(parameters, tie if tie and tie.embedding in parameters else None)


def _list_placements(
    operations: Sequence[Any], groups: list[list[str]], shape: tuple[int, ...], shapes: Shapes
) -> list[Placement]:
    """`groups` has the stored names for each of a converter's patterns, in the order of the experts."""
    match operations:
        case []:
            return [Placement(groups[0][0])]
        case [loading.Transpose(dim0=1, dim1=2) as transpose] if len(groups[0]) == 1:
            is_transposed = not (transpose.check_dims and shapes[groups[0][0]] == shape)
            return [Placement(groups[0][0], is_transposed=is_transposed)]
        case [loading.MergeModulelist(dim=0)] | [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)]:
            if len(shape) != 3 or any(len(names) != shape[0] for names in groups):
                return []
            placements, first_row = [], 0
            for names in groups:
                placements += [Placement(name, expert, first_row) for expert, name in enumerate(names)]
                first_row += shapes[names[0]][0]
            return placements
    return []


def _get_kind(model: Any, name: str, shape: tuple[int, ...]) -> ParameterKind:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    kinds: dict[type, ParameterKind] = {torch.nn.Linear: "linear", Conv1D: "conv1d", torch.nn.Embedding: "embedding"}
    if attribute == "weight":
        return next((kind for module_class, kind in kinds.items() if isinstance(module, module_class)), "other")
    if len(shape) == 3:
        return "transposed experts" if getattr(module, "is_transposed", False) else "experts"
    return "other"


def _find_tie(model: Any, state: dict[str, Any]) -> Tie | None:
    head = model.get_output_embeddings()
    if head is None or (embedding := model.get_input_embeddings()).weight is not head.weight:
        return None
    names = {module: f"{path}.weight" for path, module in model.named_modules() if f"{path}.weight" in state}
    return Tie(names[embedding], names[head])
