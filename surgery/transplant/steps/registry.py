"""The steps that a recipe may use."""

from surgery.transplant.steps import copying, experts, merging, neurons, stacking, values
from surgery.transplant.steps.base import Step

STEPS: list[type[Step]] = [
    copying.CopyTensors,
    copying.CopyLayer,
    copying.CopyFfn,
    copying.CopyAttention,
    stacking.StackLayers,
    stacking.DropLayers,
    neurons.PermuteNeurons,
    neurons.SelectNeurons,
    neurons.DropNeurons,
    neurons.ScatterNeurons,
    experts.DropExperts,
    values.Cast,
    values.Zero,
    values.Noise,
    values.Scale,
    values.Interpolate,
    *merging.MERGE_STEPS,
]


def list_ops() -> list[str]:
    return [str(step.__struct_config__.tag) for step in STEPS]
