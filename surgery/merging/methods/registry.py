"""The merge methods, by the names that mergekit gives them."""

from ledger import UsageError
from surgery.merging.methods.arcee_fusion import ArceeFusion
from surgery.merging.methods.base import MergeMethod
from surgery.merging.methods.linear import Linear, Passthrough
from surgery.merging.methods.model_stock import ModelStock
from surgery.merging.methods.nearswap import NearSwap
from surgery.merging.methods.sce import Sce
from surgery.merging.methods.sparsifiers import LargestMagnitudes, MiddleMagnitudes, RankedDropout, UniformDropout
from surgery.merging.methods.spherical import Karcher, MultiSlerp, NuSlerp, Slerp
from surgery.merging.methods.task_vectors import TaskVectorMerge

METHODS: dict[str, MergeMethod] = {
    method.name: method
    for method in (
        Linear(),
        Slerp(),
        NuSlerp(),
        MultiSlerp(),
        Karcher(),
        TaskVectorMerge("task_arithmetic"),
        TaskVectorMerge("ties", LargestMagnitudes(), elects_signs=True, normalize=True),
        TaskVectorMerge("dare_linear", UniformDropout(), rescale=True),
        TaskVectorMerge("dare_ties", UniformDropout(), elects_signs=True, rescale=True),
        TaskVectorMerge("della", RankedDropout(), elects_signs=True, normalize=True, rescale=True),
        TaskVectorMerge("della_linear", RankedDropout(), rescale=True),
        TaskVectorMerge("breadcrumbs", MiddleMagnitudes()),
        TaskVectorMerge("breadcrumbs_ties", MiddleMagnitudes(), elects_signs=True),
        Sce(),
        ModelStock(),
        NearSwap(),
        ArceeFusion(),
        Passthrough(),
    )
}


def get_method(name: str) -> MergeMethod:
    if (method := METHODS.get(name.strip().lower())) is None:
        raise UsageError(f"the merge method `{name}` isn't supported: use one of {', '.join(METHODS)}")
    return method
