"""The parts of a decoder layer, as an adapter describes them."""

from dataclasses import dataclass

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from surgery.architectures.experts import RoutedExperts
from surgery.architectures.neuron_layouts import NeuronTensor


@dataclass(frozen=True)
class Projection:
    """A linear module, and its path in the model."""

    path: str
    module: nn.Module

    @property
    def name(self) -> str:
        """The weight's name among the model's parameters."""
        return f"{self.path}.weight"

    @property
    def transposed(self) -> bool:
        """Whether the weight is [in, out]. A square weight's shape can't tell, so the module's type decides."""
        return isinstance(self.module, Conv1D)

    @property
    def weight(self) -> Tensor:
        """The weight in its stored orientation."""
        return self.module.get_parameter("weight")

    @property
    def matrix(self) -> Tensor:
        """A view of the weight as [out, in]."""
        return self.weight.T if self.transposed else self.weight

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, "bias", None)


@dataclass(frozen=True)
class FeedForward:
    """A dense feed-forward network (FFN). Its neurons' activations, the keys, are the input of `down`."""

    gate: Projection | None
    up: Projection
    down: Projection

    @property
    def path(self) -> str:
        """The module that holds the projections. In OPT that is the layer itself."""
        return self.down.path.rpartition(".")[0]

    @property
    def width(self) -> int:
        return self.down.matrix.shape[1]

    @property
    def fused(self) -> bool:
        """Whether `up` holds the gate's rows as well as its own, as in Phi-3."""
        return self.up.matrix.shape[0] == 2 * self.width

    def list_neuron_parameters(self) -> list[NeuronTensor]:
        """The parameters with a slice for each neuron, by their names in memory, in the order of `NeuronLayout`."""
        inputs = [projection for projection in (self.gate, self.up) if projection]
        return [
            *(NeuronTensor(projection.name, projection.transposed) for projection in inputs),
            NeuronTensor(self.down.name, not self.down.transposed),
            *(NeuronTensor(f"{projection.path}.bias", False) for projection in inputs if projection.bias is not None),
        ]

    def list_neuron_vectors(self, model: nn.Module) -> list[str]:
        """The names of the vectors with an element for each neuron: the biases, and the weight of BitNet's norm."""
        if self.width == self.down.matrix.shape[0]:  # A shape can't tell them from those of the residual stream.
            return []
        parameters = model.get_submodule(self.path).named_parameters(self.path)
        return [
            name
            for name, value in parameters
            if value.shape == (self.width,) and name.count(".") <= self.down.name.count(".")
        ]


@dataclass(frozen=True)
class Layer:
    """One decoder layer. A part that it lacks is None."""

    index: int
    path: str
    block: nn.Module
    attention: nn.Module | None
    ffn: FeedForward | None
    """The FFN that every token uses: the dense one, or the shared expert. `ArchitectureAdapter.get_ffn` verifies it."""
    experts: RoutedExperts | None = None
    """`ArchitectureAdapter.get_experts` verifies them."""
    recurrence: nn.Module | None = None
    """A state-space, linear-attention or convolution mixer. Falcon-H1 has one beside its attention."""

    @property
    def reuses_keys_and_values(self) -> bool:
        """Whether the attention reads the keys and values that an earlier layer computed in the same pass."""
        return bool(getattr(self.attention, "is_kv_shared_layer", False))
