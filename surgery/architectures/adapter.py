"""The interface through which the other layers see a model's structure."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ledger import UsageError
from surgery.architectures.components import FeedForward, Layer
from surgery.architectures.config import ACTIVATION_KEYS, get_context_length
from surgery.architectures.experts import RoutedExperts
from surgery.architectures.families import Trait, has_trait
from surgery.architectures.neuron_layouts import FLOAT_DTYPES, ExpertSlices, NeuronLayout, NeuronTensor
from surgery.architectures.stored_names import StoredSource, locate_slice, map_stored_names
from surgery.architectures.verification import verify_experts, verify_ffn
from surgery.errors import Unsupported


class ArchitectureAdapter(ABC):
    """The structure of one causal language model from transformers, which may be on the meta device.

    To support another structure, subclass this, list the class in `registry.ADAPTERS`, and add a model type for it to
    tests/surgery/architectures/test_adapters.py.

    Attributes:
        model: The transformers model.
        config: Its text config.
        architecture: Its class name, for messages.
        stack_path, blocks: The path of the list of decoder layers, and that list.
        layers: The description of each.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.architecture: str = type(model).__name__
        self.config = model.config.get_text_config()
        self.hidden_size: int = self.config.hidden_size
        self.context_length = get_context_length(model.config)
        self.stack_path, self.blocks = self.find_stack()
        self.layers = tuple(
            self.describe_layer(index, f"{self.stack_path}.{index}", block) for index, block in enumerate(self.blocks)
        )
        self._verified_layers: set[int] = set()
        self._verified_signatures: set[object] = set()
        self._sources: tuple[tuple[str, ...], dict[str, StoredSource]] = (), {}

    @classmethod
    @abstractmethod
    def supports(cls, model: Any) -> bool:
        """Whether this adapter describes `model`."""

    @abstractmethod
    def describe_layer(self, index: int, path: str, block: nn.Module) -> Layer:
        """Find the mixers, the FFN and the experts of one decoder layer."""

    @abstractmethod
    def list_residual_writers(self, layer: Layer) -> list[str]:
        """The paths of the modules whose outputs `layer` adds to the residual stream."""

    def find_stack(self) -> tuple[str, nn.ModuleList]:
        depth = getattr(self.config, "num_hidden_layers", None)
        decoder_modules = set(self.model.get_decoder().modules())
        for path, module in self.model.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth and module in decoder_modules:
                return path, module
        raise Unsupported(f"{self.architecture} has no single stack of decoder layers")

    @property
    def activation_name(self) -> str:
        """The FFN's activation function, as transformers names it."""
        return next(filter(None, (getattr(self.config, key, None) for key in ACTIVATION_KEYS)), "gelu")

    @property
    def has_independent_layers(self) -> bool:
        """Whether the layers are known to pass nothing to each other except the residual stream."""
        return has_trait(self.model.config.model_type, Trait.INDEPENDENT_LAYERS)

    def get_layer(self, index: int) -> Layer:
        if not 0 <= index < len(self.layers):
            raise UsageError(f"there is no layer {index}: this model has layers 0 to {len(self.layers) - 1}")
        return self.layers[index]

    def get_ffn(self, index: int) -> FeedForward:
        """The dense FFN or the shared expert of a layer, verified by running the layer.

        Raises:
            UsageError: There is no such layer.
            Unsupported: The layer has no dense FFN, or the detected one fails verification.
        """
        layer = self.get_layer(index)
        if layer.ffn is None:
            raise Unsupported(f"{self.architecture} has no dense feed-forward network in layer {index}")
        if index not in self._verified_layers:
            self._verify_ffn(layer, layer.ffn)
            self._verified_layers.add(index)
        return layer.ffn

    def _verify_ffn(self, layer: Layer, ffn: FeedForward) -> None:
        # Layers of one class whose FFNs have the same paths and shapes share one verification.
        names = [part.name for part in ffn.list_neuron_parameters()]
        shapes = ((name.removeprefix(layer.path), self.model.get_parameter(name).shape) for name in names)
        signature = (type(layer.block), *shapes)
        if signature not in self._verified_signatures and not verify_ffn(self.model, self.layers, layer.index, ffn):
            raise Unsupported(
                f"can't verify that {ffn.down.path} belongs to the feed-forward network of {self.architecture}: "
                f"the output of layer {layer.index} isn't invariant to reordering its neurons"
            )
        self._verified_signatures.add(signature)

    def get_experts(self, index: int) -> RoutedExperts:
        """The routed experts of a layer, verified by running the layer.

        Raises:
            UsageError: There is no such layer.
            Unsupported: The layer has no routed experts, or the detected ones fail verification.
        """
        layer = self.get_layer(index)
        if (experts := layer.experts) is None:
            raise Unsupported(f"{self.architecture} has no routed experts in layer {index}")
        signature = (type(layer.block), type(experts.module), experts.count, experts.width)
        if signature not in self._verified_signatures and not verify_experts(self.model, self.layers, index, experts):
            raise Unsupported(
                f"can't verify the experts at {experts.path} of {self.architecture}: "
                f"running them one at a time doesn't reproduce the output of layer {index}"
            )
        self._verified_signatures.add(signature)
        return experts

    def get_stored_experts(self, index: int, tensors: Mapping[str, Any]) -> list[ExpertSlices]:
        """Each routed expert's slices of the stored tensors. `tensors` gives each one's `shape` and `dtype`."""
        experts, sources = self.get_experts(index), self.get_stored_sources(tensors)
        shapes = {name: tuple(value.shape) for name, value in experts.module.named_parameters(experts.path)}
        return [
            ExpertSlices._make(
                part and locate_slice(part, shapes[part.name], sources.get(part.name), tensors)
                for part in experts.get_slices(expert)
            )
            for expert in range(experts.count)
        ]

    def get_neuron_layout(self, index: int, tensors: Mapping[str, Any]) -> NeuronLayout:
        """The stored tensors that hold a layer's neurons. `tensors` gives each stored tensor's `shape` and `dtype`."""
        ffn, parts = self.get_ffn(index), {}
        for parameter, by_column in ffn.list_neuron_parameters():
            name = self.get_stored_name(parameter, tensors)
            shape = self.model.get_parameter(parameter).shape
            if tuple(tensors[name].shape) != shape or tensors[name].dtype not in FLOAT_DTYPES:
                raise Unsupported(
                    f"{name} is quantised, or doesn't have the shape {list(shape)} that config.json gives"
                )
            parts[parameter] = NeuronTensor(name, by_column)
        return NeuronLayout(ffn.width, list(parts.values()), parts[ffn.down.name])

    # Names in memory and in the checkpoint. `stored` is always the names that the checkpoint has.

    def find_stored_names(self, name: str, tensor: Tensor, stored: Collection[str]) -> list[str]:
        """The stored tensors that `tensor` is loaded from. Fused experts have several, and a tied head has none."""
        if direct_name := self._find_direct_name(name, stored):
            return [direct_name]
        source = self.get_stored_sources(stored).get(name)
        return source.names if source else []

    def get_stored_sources(self, stored: Collection[str]) -> dict[str, StoredSource]:
        """How the loader fills each parameter and buffer from `stored`, by its name in memory."""
        if (names := tuple(stored)) != self._sources[0]:
            self._sources = names, map_stored_names(self.model, names)
        return self._sources[1]

    def list_component_tensors(self, index: int, component: str, stored: Collection[str]) -> list[str]:
        """The stored tensors of a layer's `ffn`, with its experts, or of its `attention`, or else its recurrence."""
        layer = self.get_layer(index)
        members = [layer.recurrence if layer.attention is None else layer.attention]
        if component == "ffn":
            projections = (layer.ffn.gate, layer.ffn.up, layer.ffn.down) if layer.ffn else ()
            members = [projection.module for projection in projections if projection]
            members += [layer.experts.module, layer.experts.router] if layer.experts else []
        children = (item for item in layer.block.named_children() if set(item[1].modules()) & set(members))
        prefixes = tuple(f"{layer.path}.{name}." for name, _ in children)
        sources = self.get_stored_sources(stored)
        return [name for key, source in sources.items() if key.startswith(prefixes) for name in source.names]

    def get_stored_name(self, parameter: str, stored: Collection[str]) -> str:
        """The one stored tensor that a parameter is loaded from. Only names are matched, not values."""
        names = self.find_stored_names(parameter, self.model.get_parameter(parameter), stored)
        if len(names) != 1:
            raise Unsupported(f"{self.architecture} doesn't store {parameter} as a tensor of its own")
        return names[0]

    def get_stored_parameters(self, stored: Collection[str]) -> dict[str, nn.Parameter]:
        """Parameters by stored name, without the tensors that the loader ignores or fuses."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        matches = ((self.find_stored_names(name, value, stored), value) for name, value in parameters)
        return {names[0]: value for names, value in matches if len(names) == 1}

    def export_tensors(self, stored: Collection[str]) -> dict[str, Tensor]:
        """The model's current parameters and buffers, named and shaped as the checkpoint stores them."""
        exported, remaining = {}, {}
        for name, value in self.model.state_dict().items():
            if direct_name := self._find_direct_name(name, stored):
                exported[direct_name] = value
            else:
                remaining[name] = value
        converted = revert_weight_conversion(self.model, remaining)
        return exported | {name: value for name, value in converted.items() if name in stored}

    def _find_direct_name(self, name: str, stored: Collection[str]) -> str | None:
        candidates = name, name.removeprefix(f"{self.model.base_model_prefix}.")
        return next((candidate for candidate in candidates if candidate in stored), None)
