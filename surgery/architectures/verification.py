"""Verify a detected FFN, or detected experts, by running the model's own code.

Reordering the neurons in all of an FFN's tensors must leave its layer's output unchanged, and reordering them in the
down-projection alone must change it. The test runs on a copy of the architecture with random weights, so it needs no
checkpoint, and zero or non-finite weights can't hide a wrong detection.
"""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from surgery.architectures.components import FeedForward, Layer
from surgery.architectures.experts import Route, RoutedExperts
from surgery.architectures.neuron_layouts import NeuronTensor

# The change from a consistent reordering, relative to the change from an inconsistent one.
_TOLERANCE = 1e-3
_RANDOM_PERIOD = 65_537  # A prime, so that the rows of a matrix filled with repeats still differ.
_PROBE_LENGTH = 2
_PROBE_ERRORS = AttributeError, LookupError, TypeError, ValueError


class _InputsCaptured(Exception):
    """Carries the arguments of a layer out of the forward pass."""


def verify_ffn(model: Any, layers: Sequence[Layer], index: int, ffn: FeedForward) -> bool:
    """Whether `ffn` holds all the tensors that define the neurons of layer `index` of `model`."""
    with torch.inference_mode(False), torch.no_grad(), suppress(*_PROBE_ERRORS):
        return _is_permutation_invariant(build_replica(model, layers[index + 1 :]), layers[index].path, ffn)
    return False


def verify_experts(model: Any, layers: Sequence[Layer], index: int, experts: RoutedExperts) -> bool:
    """Whether running `experts` one at a time gives the layer's output, and each neuron reads only its own rows."""
    with torch.inference_mode(False), torch.no_grad(), suppress(*_PROBE_ERRORS):
        replica = build_replica(model, layers[index + 1 :])
        experts, run_layer = experts.bind(replica), capture_layer(replica, layers[index].path)
        expected = run_layer({})
        with experts.register_keys_hook(lambda route, keys: None):
            error = (run_layer({}) - expected).norm()
        with experts.register_keys_hook(lambda route, keys: keys.roll(1, -1)):
            control = (run_layer({}) - expected).norm()
        return bool(error < _TOLERANCE * control) and _is_elementwise(experts)
    return False


def verify_routing(model: Any, layers: Sequence[Layer], index: int, axes: Mapping[str, int]) -> bool:
    """Whether reversing the router's tensors along `axes`, by name, reverses which experts get each token."""
    experts = layers[index].experts
    assert experts is not None
    with torch.inference_mode(False), torch.no_grad(), suppress(RuntimeError, *_PROBE_ERRORS):
        replica = build_replica(model, layers[index + 1 :])
        run_layer, state, count = capture_layer(replica, layers[index].path), replica.state_dict(), experts.count

        def measure_weights(parameters: dict[str, Tensor]) -> Tensor:
            weights = torch.zeros(count, _PROBE_LENGTH, device="cpu")

            def record_route(route: Route, _keys: Tensor) -> None:
                weights[route.expert, route.token_indices] = route.weights.float()

            with experts.bind(replica).register_keys_hook(record_route):
                run_layer(parameters)
            return weights

        reversed_tensors = {}
        for name, axis in axes.items():
            if state[name].ndim < 3:  # The experts' own matrices have no effect on the routing.
                order = [*reversed(range(count)), *range(count, state[name].shape[axis])]
                reversed_tensors[name] = state[name].index_select(axis, torch.tensor(order, device="cpu"))
        expected = measure_weights({})
        return bool(expected.any()) and torch.allclose(measure_weights(reversed_tensors).flip(0), expected, atol=1e-4)
    return False


def _is_elementwise(experts: RoutedExperts) -> bool:
    """Whether reordering the rows of the gate and up slices reorders the activations in the same way."""
    slices = experts.get_slices(0)
    parts = [part for part in (slices.gate, slices.up) if part]
    projected = torch.randn(2, len(parts) * experts.width, generator=torch.Generator().manual_seed(0), device="cpu")
    reordered = projected.clone()
    for part in parts:
        reordered[:, part.rows] = projected[:, part.rows].roll(1, -1)
    return torch.allclose(experts.activate(reordered), experts.activate(projected).roll(1, -1), atol=1e-5)


def build_replica(model: Any, omitted_layers: Sequence[Layer] = ()) -> Any:
    """A copy of the architecture with random weights in its decoder. `omitted_layers` stay on the meta device."""
    config = copy.deepcopy(model.config)
    config._experts_implementation = "eager"  # The others copy or align the stacked weights.
    with torch.device("meta"):
        replica = type(model)(config).eval()
    omitted = {module for layer in omitted_layers for module in replica.get_submodule(layer.path).modules()}
    _fill_with_random_values([module for module in replica.get_decoder().modules() if module not in omitted])
    return replica


def capture_layer(model: Any, layer_path: str) -> Callable[[dict[str, Tensor]], Tensor]:
    """A function that runs one layer on fixed inputs, with the given parameters, by full name, in place of its own."""
    block = model.get_submodule(layer_path)
    args, kwargs = _capture_inputs(model, block)

    def run_layer(parameters: dict[str, Tensor]) -> Tensor:
        inputs = tuple(value.clone() if isinstance(value, Tensor) else value for value in args)
        parameters = {name.removeprefix(f"{layer_path}."): value for name, value in parameters.items()}
        output = torch.func.functional_call(block, parameters, inputs, kwargs)
        states: Tensor = output if isinstance(output, Tensor) else output[0]
        return states

    return run_layer


def _is_permutation_invariant(model: Any, layer_path: str, ffn: FeedForward) -> bool:
    run_layer = capture_layer(model, layer_path)

    def run_with_reordered(parts: Sequence[NeuronTensor]) -> Tensor:
        parameters = {}
        for name, by_column in parts:
            axis = int(by_column)
            runs = model.get_parameter(name).unflatten(axis, (-1, ffn.width))  # A fused tensor has two runs.
            parameters[name] = runs.roll(1, axis + 1).flatten(axis, axis + 1)
        return run_layer(parameters)

    parts = ffn.list_neuron_parameters()
    parts += [NeuronTensor(name, False) for name in ffn.list_neuron_vectors(model)]
    expected = run_with_reordered([])
    error = (run_with_reordered(parts) - expected).norm()
    control = (run_with_reordered([part for part in parts if part.name == ffn.down.name]) - expected).norm()
    return bool(error < _TOLERANCE * control)


def _capture_inputs(model: Any, block: nn.Module) -> tuple[Any, ...]:
    def stop(_block: nn.Module, args: Any, kwargs: Any) -> None:
        raise _InputsCaptured(args, kwargs)

    try:
        with block.register_forward_pre_hook(stop, with_kwargs=True):
            model.get_decoder()(input_ids=torch.arange(2, 2 + _PROBE_LENGTH, device="cpu")[None], use_cache=False)
    except _InputsCaptured as captured:
        return captured.args
    raise ValueError("the layer was never called")


def _fill_with_random_values(modules: Sequence[nn.Module]) -> None:
    """Parameters of one shape share their memory, so the cost is that of one layer."""
    noise = torch.randn(_RANDOM_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")

    @functools.cache
    def create_values(shape: torch.Size) -> Tensor:
        values = noise.repeat(shape.numel() // len(noise) + 1)[: shape.numel()].view(shape)
        return values.mul_(shape[-1] ** -0.5) if len(shape) > 1 else values.mul_(0.1).add_(0.5)

    @functools.cache
    def create_table(shape: torch.Size) -> Tensor:
        """Each embedding or expert is the one before it shifted by an element, so they differ and share memory."""
        entry = create_values(shape[1:])
        storage = entry.flatten().repeat(shape[0] // max(entry.numel(), 1) + 2)
        return storage.as_strided(shape, (1, *entry.stride()))

    for module in modules:
        for name, parameter in list(module.named_parameters(recurse=False)):
            is_table = isinstance(module, nn.Embedding) or parameter.ndim > 2
            values = create_table(parameter.shape) if is_table else create_values(parameter.shape)
            setattr(module, name, nn.Parameter(values, requires_grad=False))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.ones_like(buffer, device="cpu"))
