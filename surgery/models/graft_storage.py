"""A revision's grafts, on the model in memory.

A graft NAME is two tracked files that stock loaders ignore: `grafts/NAME.json`, and `grafts/NAME.safetensors`, whose
tensors are named as the parameters are in memory, such as `grafts.NAME.7.body.up.weight` for layer 7.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import msgspec
import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

import ledger
from ledger import FormatError, Ledger, Revision, State
from surgery.architectures.adapter import ArchitectureAdapter
from surgery.errors import Unsupported
from surgery.models.graft_modules import GraftLayer, GraftNetwork
from surgery.runtime.tensors import to_torch

GRAFTS_PREFIX = "grafts"


class GraftDescription(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    format: Literal[1]
    layers: tuple[int, ...]
    host_layers: int
    activation: str
    transposed: bool


def get_graft_paths(name: str) -> tuple[str, str]:
    """The paths of a graft's description and of its tensors."""
    return f"{GRAFTS_PREFIX}/{name}.json", f"{GRAFTS_PREFIX}/{name}.safetensors"


def list_grafts(state: State) -> list[str]:
    return [
        match[1] for path in state.files if (match := re.fullmatch(rf"{GRAFTS_PREFIX}/([\w-]+)\.safetensors", path))
    ]


def list_graft_tensors(state: State) -> dict[str, ledger.Tensor]:
    files = (state.files[get_graft_paths(name)[1]] for name in list_grafts(state))
    return {name: tensor for file in files for name, tensor in file.tensors.items()}


class GraftDict(nn.ModuleDict):
    """`model.grafts`: each graft's `GraftLayer` modules, by layer."""

    digests: Sequence[str] = ()
    handles: Sequence[Any] = ()


def sync_grafts(adapter: ArchitectureAdapter, repository: Ledger, rev: Revision = None) -> bool:
    """Give the model exactly the grafts of a revision. Returns whether that changed it."""
    state, model = repository.state(rev), adapter.model
    attached: GraftDict | None = getattr(model, GRAFTS_PREFIX, None)
    graft_names = list_grafts(state)
    digests = [
        state.files[path].digest for name in graft_names for path in get_graft_paths(name) if path in state.files
    ]
    if digests == (attached.digests if attached else []):
        return False
    grafts = GraftDict({name: _load_graft(adapter, repository, rev, state, name) for name in graft_names})
    if attached:
        for handle in attached.handles:
            handle.remove()
        delattr(model, GRAFTS_PREFIX)
    if grafts:
        grafts.digests, grafts.handles = (
            digests,
            [handle for graft in grafts.values() for handle in _register_hooks(adapter, graft)],
        )
        model.add_module(GRAFTS_PREFIX, grafts)
    return True


def build_graft(
    adapter: ArchitectureAdapter, description: GraftDescription, tensors: Mapping[str, Tensor]
) -> nn.ModuleDict:
    """One graft's `GraftLayer` modules, by layer, from tensors named like `7.router.bias`."""
    graft_layers = nn.ModuleDict()
    for layer in description.layers:
        prefix = f"{layer}.body."
        network_tensors = {
            name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)
        }
        body = GraftNetwork(network_tensors, description.activation, description.transposed)
        graft_layer = graft_layers[str(layer)] = GraftLayer(body, adapter.hidden_size, adapter.layers[layer].path)
        graft_layer.router.load_state_dict({name: tensors[f"{layer}.router.{name}"] for name in ("weight", "bias")})
        graft_layer.to(adapter.get_ffn(layer).down.weight.device, torch.float32)
    return graft_layers.eval().requires_grad_(False)


def get_ffn_path(adapter: ArchitectureAdapter, layer: int) -> str:
    path = adapter.get_ffn(layer).path
    if path == adapter.layers[layer].path:
        raise Unsupported(f"{adapter.architecture}'s feed-forward network isn't a module of its own, as grafts need")
    return path


@contextmanager
def attach_temporarily(adapter: ArchitectureAdapter, graft: nn.Module) -> Iterator[None]:
    handles = _register_hooks(adapter, graft)
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _register_hooks(adapter: ArchitectureAdapter, graft: nn.Module) -> list[Any]:
    graft_layers = [(get_ffn_path(adapter, int(layer)), graft_layer) for layer, graft_layer in graft.named_children()]
    return [
        adapter.model.get_submodule(path).register_forward_hook(graft_layer.add_to_output)
        for path, graft_layer in graft_layers
    ]


def _load_graft(
    adapter: ArchitectureAdapter, repository: Ledger, rev: Revision, state: State, name: str
) -> nn.ModuleDict:
    description_path, tensors_path = get_graft_paths(name)
    try:
        description = msgspec.json.decode(repository.read_file(description_path, rev), type=GraftDescription)
        if description.host_layers != len(adapter.layers) or description.activation not in ACT2FN:
            raise ValueError(f"it was made for {description.host_layers} layers, with {description.activation}")
        tensors = {
            tensor.removeprefix(f"{GRAFTS_PREFIX}.{name}."): to_torch(repository.read(tensor, rev, tensors_path))
            for tensor in state.files[tensors_path].tensors
        }
        graft = build_graft(adapter, description, tensors)
        for graft_layer in graft.values():
            graft_layer(next(graft_layer.parameters()).new_zeros(adapter.hidden_size))
    except torch.OutOfMemoryError:
        raise
    except (msgspec.MsgspecError, LookupError, ValueError, RuntimeError, TypeError) as error:
        raise FormatError(
            f"the graft in {tensors_path} doesn't fit this model ({error}): roll back or remove it"
        ) from None
    return graft
