"""Where a model's parameters are in its checkpoint, by the conversions that transformers' loader applies."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from transformers import conversion_mapping
from transformers import core_model_loading as loading

from surgery.architectures.neuron_layouts import FLOAT_DTYPES, TensorSlice
from surgery.errors import Unsupported


class StoredSource(NamedTuple):
    """The stored tensors that one parameter or buffer is loaded from."""

    groups: list[list[str]]
    """The stored names for each of the converter's patterns, in the order of the experts. One name if only renamed."""
    operations: Sequence[Any] = ()

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]


def map_stored_names(model: Any, stored_names: Iterable[str]) -> dict[str, StoredSource]:
    """The source of each entry of `model.state_dict()` that is stored. `model` may be on the meta device."""
    state = dict.fromkeys(model.state_dict(keep_vars=True), True)
    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [item for item in transforms if isinstance(item, loading.WeightRenaming)]
    converters = [item for item in transforms if isinstance(item, loading.WeightConverter)]
    converter_by_pattern = {pattern: item for item in converters for pattern in item.source_patterns}
    matches: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for stored_name in sorted(stored_names, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(stored_name, renamings, converters, model.base_model_prefix, state)
        if name not in state and stored_name in state:
            name, pattern = stored_name, None
        if name in state:
            matches[name][pattern].append(stored_name)
    sources = {}
    for name, groups in matches.items():
        if None in groups:
            sources[name] = StoredSource([groups[None][:1]])
            continue
        converter = converter_by_pattern[next(iter(groups))]
        source = StoredSource([groups[pattern] for pattern in converter.source_patterns], converter.operations)
        # A converter that splits a tensor is matched under its first target only.
        sources |= {name.replace(converter.target_patterns[0], target): source for target in converter.target_patterns}
    return sources


def locate_slice(
    part: TensorSlice, shape: tuple[int, ...], source: StoredSource | None, tensors: Mapping[str, Any]
) -> TensorSlice:
    """The stored form of `part`, one expert's slice of a parameter of `shape` that is loaded from `source`.

    Raises:
        Unsupported: The stored tensors are missing, quantised, of another shape, or converted in an unknown way.
    """
    located, expected_shape = _convert_slice(part, shape, source, tensors) if source else (None, ())
    if located is None:
        raise Unsupported(f"can't locate expert {part.expert} of {part.name} in the checkpoint's tensors")
    stored = tensors[located.name]
    if tuple(stored.shape) != expected_shape or stored.dtype not in FLOAT_DTYPES:
        raise Unsupported(
            f"{located.name} is quantised, or doesn't have the shape {list(expected_shape)} that config.json gives"
        )
    return located


def _convert_slice(
    part: TensorSlice, shape: tuple[int, ...], source: StoredSource, tensors: Mapping[str, Any]
) -> tuple[TensorSlice | None, tuple[int, ...]]:
    """The stored slice, and the shape that its tensor must have."""
    assert part.expert is not None
    first_name, has_all_experts = source.names[0], all(len(group) == shape[0] for group in source.groups)
    match source.operations:
        case []:
            return part._replace(name=first_name), shape
        case [loading.Transpose(dim0=1, dim1=2) as transpose]:
            if transpose.check_dims and tuple(tensors[first_name].shape) == shape:
                return part._replace(name=first_name), shape
            return part._replace(name=first_name, transposed=not part.transposed), (shape[0], shape[2], shape[1])
        case [loading.MergeModulelist(dim=0)] if has_all_experts:
            return part._replace(name=source.groups[0][part.expert], expert=None), shape[1:]
        case [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)] if has_all_experts and not part.transposed:
            row_count = shape[1] // len(source.groups)
            for index, group in enumerate(source.groups):
                if part.rows == slice(index * row_count, (index + 1) * row_count):
                    return TensorSlice(group[part.expert]), (row_count, *shape[2:])
    return None, ()
