"""The general adapter: a stack of layers whose FFNs and experts are found by the shapes of their parameters."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from surgery.architectures.adapter import ArchitectureAdapter
from surgery.architectures.components import FeedForward, Layer, Projection
from surgery.architectures.experts import find_experts
from surgery.architectures.tensor_names import is_in_component

# In Gemma 2 and OLMo 2, these norms' outputs are what is added to the residual stream.
_OUTPUT_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


def _is_recurrence(module: nn.Module) -> bool:
    """Whether `module` mixes tokens through a state."""
    class_name = type(module).__name__
    if class_name.endswith("Attention"):
        return class_name.endswith(("LinearAttention", "LightningAttention", "DeltaAttention"))
    return any(isinstance(child, nn.Conv1d) for child in module.children())


class DenseAdapter(ArchitectureAdapter):
    """Accepts any model."""

    @classmethod
    def supports(cls, model: Any) -> bool:
        return True

    def describe_layer(self, index: int, path: str, block: nn.Module) -> Layer:
        attention = next((module for module in block.modules() if type(module).__name__.endswith("Attention")), None)
        recurrence = next((child for child in block.children() if _is_recurrence(child)), None)
        if attention is recurrence:
            attention = None
        experts = find_experts(path, block)
        router = experts.router if experts else None
        excluded = [module for module in (attention, recurrence, router) if module is not None]
        ffn = self._find_ffn(path, block, {module for parent in excluded for module in parent.modules()})
        return Layer(index, path, block, attention, ffn, experts, recurrence)

    def list_residual_writers(self, layer: Layer) -> list[str]:
        """The layer's children that hold matrices, so a mixture of experts or a recurrence counts as one writer."""
        if hasattr(layer.block, _OUTPUT_NORMS[1]):
            return [f"{layer.path}.{name}" for name in _OUTPUT_NORMS]
        up_path = layer.ffn and layer.ffn.up.path  # OPT's up-projection is a child of the layer, and writes nothing.
        children = ((f"{layer.path}.{name}", child) for name, child in layer.block.named_children())
        return [path for path, child in children if path != up_path and any(p.ndim > 1 for p in child.parameters())]

    def _find_ffn(self, layer_path: str, block: nn.Module, excluded: set[nn.Module]) -> FeedForward | None:
        candidates = []
        for path, module in block.named_modules(prefix=layer_path):
            # A recurrent mixer has an input and an output projection too, with a convolution between them.
            if module in excluded or any(isinstance(child, nn.Conv1d) for child in module.children()):
                continue
            projections = [
                Projection(f"{path}.{name}", child)
                for name, child in module.named_children()
                if isinstance(child, nn.Linear | Conv1D)
            ]
            if ffn := self._match_ffn(projections):
                candidates.append(ffn)

        def rank(ffn: FeedForward) -> tuple[bool, int]:
            return is_in_component("ffn", ffn.down.name.removeprefix(f"{layer_path}.")), ffn.width

        # Gemma 3n and Gemma 4 have other pairs of projections with an FFN's shapes, such as `per_layer_projection`.
        return max(candidates, key=rank, default=None)

    def _match_ffn(self, projections: list[Projection]) -> FeedForward | None:
        outputs = [projection for projection in projections if projection.matrix.shape[0] == self.hidden_size]
        if len(projections) not in (2, 3) or not outputs:
            return None
        down = outputs[-1]
        width = down.matrix.shape[1]
        inputs = [projection for projection in projections if projection is not down]
        input_shapes = (width, self.hidden_size), (2 * width, self.hidden_size)
        if any(projection.matrix.shape not in input_shapes for projection in inputs):
            return None
        # The gate and up projections have the same shape. The gate is named so, or else comes first.
        *gate, up = sorted(inputs, key=lambda projection: "gate" not in projection.path.rpartition(".")[2])
        return FeedForward(gate[0] if gate else None, up, down)
