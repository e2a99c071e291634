"""The memory of a loaded model that holds each stored tensor."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor
from transformers import core_model_loading as loading

import ledger
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.runtime.tensors import get_stored


class StoredView(NamedTuple):
    """A stored tensor is `parameter[selection]`, with its last two dimensions exchanged if `transposed`."""

    parameter: Tensor
    selection: tuple[int | slice, ...] = ()
    transposed: bool = False

    def get_values(self) -> Tensor:
        """A writable view in the stored shape and the dtype in memory. It is sharded if the parameter is."""
        values = get_stored(self.parameter).detach()[self.selection]
        return values.mT if self.transposed else values


def map_stored_views(adapter: ArchitectureAdapter, tensors: Mapping[str, ledger.Tensor]) -> dict[str, StoredView]:
    """By stored name, without the tensors that the loader ignores, or converts in a way that no view undoes."""
    state, views = adapter.model.state_dict(keep_vars=True), {}
    for name, source in adapter.get_stored_sources(tensors).items():
        parameter, first_name = state[name], source.names[0]
        match source.operations:
            case []:
                views[first_name] = StoredView(parameter)
            case [loading.Transpose(dim0=1, dim1=2) as transpose] if parameter.ndim == 3:
                is_unchanged = transpose.check_dims and tensors[first_name].shape == parameter.shape
                views[first_name] = StoredView(parameter, transposed=not is_unchanged)
            case [loading.MergeModulelist(dim=0)] | [loading.MergeModulelist(dim=0), loading.Concatenate(dim=1)]:
                row_count = parameter.shape[1] // len(source.groups)
                for part, group in enumerate(source.groups):
                    rows = slice(part * row_count, (part + 1) * row_count)
                    views |= {stored: StoredView(parameter, (expert, rows)) for expert, stored in enumerate(group)}
    return views
