"""A donor's feed-forward networks, read from its stored tensors without loading its tokenizer."""

import torch
from torch import Tensor

import ledger
from ledger import StrPath, array_from_bytes
from surgery.architectures.construction import build_meta_model
from surgery.architectures.registry import create_adapter
from surgery.errors import Unsupported
from surgery.models.graft_modules import GraftNetwork
from surgery.models.graft_storage import get_ffn_path
from surgery.runtime.tensors import to_torch


class DonorModel:
    def __init__(self, source: StrPath) -> None:
        self.files = ledger.Donor(source)
        self.adapter = create_adapter(build_meta_model(self.files.read_file("config.json")))
        self.activation = self.adapter.activation_name

    def get_sources(self, layer: int) -> dict[str, ledger.Source]:
        """A layer's stored FFN tensors, by their names in a `GraftNetwork`."""
        return {
            role: self.files.source(self.adapter.get_stored_name(name, self.files.tensor_specs))
            for role, name in self._get_parameter_names(layer).items()
        }

    def is_transposed(self, layer: int) -> bool:
        return self.adapter.get_ffn(layer).down.transposed

    def read_tensors(self, layer: int) -> dict[str, Tensor]:
        """The values of `get_sources`. Raises `Unsupported` unless a `GraftNetwork` of them equals the donor's FFN."""
        tensors = {}
        for role, source in self.get_sources(layer).items():
            stored = source.tensor
            if stored.dtype not in ("F32", "F16", "BF16"):
                raise Unsupported(f"the donor's {stored.name} is {stored.dtype}, which can't be grafted")
            tensors[role] = to_torch(array_from_bytes(source.content.read_all(), stored.dtype, stored.shape))
        if not self._reproduces_ffn(layer, {role: tensor.float() for role, tensor in tensors.items()}):
            raise Unsupported(
                f"layer {layer} of the donor, a {self.adapter.architecture}, isn't a plain feed-forward network "
                "with finite weights"
            )
        return tensors

    @torch.no_grad()
    def _reproduces_ffn(self, layer: int, tensors: dict[str, Tensor]) -> bool:
        path, x = get_ffn_path(self.adapter, layer), torch.linspace(-2, 2, 2 * self.adapter.hidden_size).view(1, 2, -1)
        state = {name.removeprefix(f"{path}."): tensors[r] for r, name in self._get_parameter_names(layer).items()}
        try:
            expected = torch.func.functional_call(self.adapter.model.get_submodule(path).eval(), state, x, strict=True)
            actual = GraftNetwork(tensors, self.activation, self.is_transposed(layer))(x)
            return bool((actual - expected).norm() <= 1e-4 * expected.norm())
        except (KeyError, RuntimeError, TypeError):
            return False

    def _get_parameter_names(self, layer: int) -> dict[str, str]:
        ffn = self.adapter.get_ffn(layer)
        parts = {role: part for role, part in (("gate", ffn.gate), ("up", ffn.up), ("down", ffn.down)) if part}
        biases = {f"{role}.bias": f"{part.path}.bias" for role, part in parts.items() if part.bias is not None}
        return {f"{role}.weight": part.name for role, part in parts.items()} | biases
