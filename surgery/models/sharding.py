"""Divide a model's matrices among ranks with transformers' tensor parallelism, whatever its architecture.

Every matrix is sharded along its last dimension, which no fusing of gates, heads or experts crosses. The plan has no
rule for a module, so transformers installs no hooks: `runtime.shards` completes each product, and the model's code and
its callers see whole activations.
"""

from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import core_model_loading as loading

from surgery.architectures.stored_names import map_stored_names
from surgery.runtime import shards
from surgery.runtime.numerics.upcast import Float32View

# A narrower shard, as of a convolution's kernel, would save less than its exchange costs.
_MIN_SHARD_COLUMNS = 16


def shard_parameters(model: Any, stored_names: Iterable[str], mesh: Any) -> None:
    """Mark the matrices of a model on the meta device as sharded, so that the loader reads only this rank's part."""
    from transformers.distributed.tensor_parallel import ALL_PARALLEL_STYLES

    sources = map_stored_names(model, stored_names)
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if name not in sources or parameter.ndim < 2:
            continue
        # Shards are rounded up to one size, which must leave some columns for the last rank.
        is_wide = parameter.shape[-1] >= mesh.size() * max(_MIN_SHARD_COLUMNS, mesh.size())
        if is_wide and all(_keeps_columns(operation, parameter.ndim) for operation in sources[name].operations):
            path, _, attribute = name.rpartition(".")
            ALL_PARALLEL_STYLES["rowwise"].shard_param(model.get_submodule(path), attribute, mesh)


def wrap_shards(model: nn.Module) -> None:
    """Replace each sharded parameter with a view that acts as the whole matrix. Tied parameters stay tied."""
    views = {
        id(parameter): nn.Parameter(Float32View(parameter.detach()), requires_grad=False)
        for parameter in model.parameters()
        if shards.is_sharded(parameter)
    }
    for module in model.modules():
        module._parameters |= {
            name: views[id(value)] for name, value in module._parameters.items() if id(value) in views
        }


def _keeps_columns(operation: Any, dimension_count: int) -> bool:
    """Whether the loader's `operation` on shards of the stored tensors gives a shard of the parameter."""
    is_join = type(operation) in (loading.MergeModulelist, loading.Concatenate)
    return is_join and operation.dim % dimension_count < dimension_count - 1
