"""Gated modules whose output is exactly zero until they are trained."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN
from transformers.pytorch_utils import Conv1D


class Router(nn.Module):
    """A gate in (-1, 1) for each position: tanh(weight · x/|x| + bias).

    It starts at exactly 0, where tanh is steepest: a sigmoid can't be exactly 0 and still have a gradient.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.tanh((nn.functional.normalize(x, dim=-1) * self.weight).sum(-1, keepdim=True) + self.bias)


class Gated(nn.Module):
    """`router(x) * body(x, ...)`, to add to a residual stream. It is exactly zero until the router is trained.

    Args:
        body: Any module whose first argument is the stream.
        width: The size of the stream's last dimension.
    """

    def __init__(self, body: nn.Module, width: int) -> None:
        super().__init__()
        self.body, self.router = body, Router(width)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output: Tensor = self.router(x) * self.body(x, *args, **kwargs)
        return output


class GraftNetwork(nn.Module):
    """A feed-forward network, between the linear maps `read` and `write` if it works in another basis.

    `tensors` are named like `up.weight`. The network's own matrices are [in, out] if `transposed`, as in GPT-2.
    """

    def __init__(self, tensors: Mapping[str, Tensor], activation: str, transposed: bool) -> None:
        super().__init__()
        self.activation = nn.GELU("tanh") if activation == "gelu_new" else ACT2FN[activation]  # One kernel, not eight.

        def create_optional(name: str, is_transposed: bool) -> nn.Module | None:
            weight = tensors.get(f"{name}.weight")
            return None if weight is None else _create_linear(weight, tensors.get(f"{name}.bias"), is_transposed)

        self.read, self.write = (
            create_optional("read", False) or nn.Identity(),
            create_optional("write", False) or nn.Identity(),
        )
        self.gate = create_optional("gate", transposed)
        self.up, self.down = (
            _create_linear(tensors[f"{name}.weight"], tensors.get(f"{name}.bias"), transposed)
            for name in ("up", "down")
        )
        self.fused = tensors["up.weight"].numel() == 2 * tensors["down.weight"].numel()

    def forward(self, x: Tensor) -> Tensor:
        x = self.read(x)
        up = self.up(x)
        gate, up = up.chunk(2, -1) if self.fused else (self.gate and self.gate(x), up)
        output: Tensor = self.write(self.down(self.activation(up) if gate is None else self.activation(gate) * up))
        return output


class GraftLayer(Gated):
    """A graft at one layer. It reads what the host's feed-forward network reads, and adds to what that writes."""

    def __init__(self, body: GraftNetwork, width: int, stream: str) -> None:
        super().__init__(body, width)
        self.stream = stream
        """The block whose output it writes into, for the census."""

    def add_to_output(self, _ffn: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        total: Tensor = output + self(args[0].to(self.router.weight)).to(output)
        return total


def _create_linear(weight: Tensor, bias: Tensor | None, transposed: bool) -> nn.Module:
    with torch.device("meta"):
        rows, columns = weight.shape
        module: nn.Module = Conv1D(columns, rows) if transposed else nn.Linear(columns, rows, bias=False)
    module.weight = nn.Parameter(weight)
    if bias is not None or transposed:
        module.bias = nn.Parameter(weight.new_zeros(weight.shape[1]) if bias is None else bias)
    return module
