"""Matrix products with frozen weights, with the fastest kernel that the device has."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from surgery.runtime import shards
from surgery.runtime.tensors import get_stored

# Packed weights double the speed of small products, at the cost of a second copy for the backward pass.
_PACK_FOR_ROWS = 256
# How many weights are converted at a time. On a CPU, a block then stays in the cache until it is multiplied.
CPU_BLOCK_SIZE, GPU_BLOCK_SIZE = 1 << 20, 1 << 25
# With fewer rows, quantising a weight for one product costs more than the 8-bit product saves.
_MIN_QUANTIZED_ROWS = 160
_MAX_CENTERED_SIZE = 1 << 26
_GRAM_BLOCK_COUNT = 6
# AVX2 adds two products of bytes in 16 bits, which larger weights would overflow.
_WEIGHT_LEVELS = 63
# The quantised value of zero, plus a half that turns the conversion's truncation into rounding.
_ZERO_POINT = torch.tensor(128.5, device="cpu")
_OUTLIER_COUNT = 16
_EPSILON = 1e-30
# An 8-bit backward pass leaves out a token whose gradient is this small relative to the top eighth's.
_NEGLIGIBLE_GRADIENT = 0.03
# oneDNN compiles a kernel for each number of rows, so there should be few such numbers.
_ROW_STEP = 16
_operand_lock = threading.RLock()


def select_search_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the processor computes in it, and float32 where it would be emulated."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = _has_onednn(device) and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if is_native else torch.float32


def prefers_int8(device: torch.device) -> bool:
    """Whether `Int8Linear` is the fastest product that the device has."""
    return _has_onednn(device) and torch.cpu._is_avx2_supported() and select_search_dtype(device) == torch.float32


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, with no gradient.

    torch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. Without that, MKL is faster.
    """
    if not x.numel():
        return x.new_zeros(*x.shape[:-1], weight.shape[0])
    if _uses_onednn_linear(x.device, x.dtype):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return result
    return nn.functional.linear(x, weight, bias)


def accumulate_gram(total: Tensor, columns: Tensor) -> Tensor:
    """Add `columns @ columns.T` to the lower triangle of `total`, which is all that a Cholesky factorisation reads."""
    block_size = -(-len(total) // _GRAM_BLOCK_COUNT)
    for start in range(0, len(total), block_size):
        end = start + block_size
        total[start:end, :end] += apply_linear(columns[start:end], columns[:end])
    return total


def multiply_float32(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` in float32, with no gradient, for a `matrix` of any dtype, which may be sharded."""
    return shards.multiply_shards(x, get_stored(matrix), _multiply_converted)


def compute_mean_row(matrix: Tensor) -> Tensor:
    """[1, columns], in float32."""
    return multiply_float32(torch.full((1, len(matrix)), 1 / len(matrix), device=matrix.device), matrix.T)


class FrozenLinear(nn.Module):
    """A view of a weight [out, in] that computes in `dtype` and is differentiable in its input alone.

    It follows in-place changes of the weight. With `pack` it keeps copies in the kernel's own layout, if there is one.
    Otherwise it keeps no copy, and a weight of another dtype is converted a block at a time.
    """

    def __init__(self, matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, pack: bool = False) -> None:
        super().__init__()
        self.matrix = matrix.detach()
        self.bias = None if bias is None else bias.detach()
        self.dtype = dtype
        self.pack = pack and self._has_packed_layout()
        self._matrices = get_stored(self.matrix), get_stored(self.matrix).T  # For the forward and the backward pass.
        self._operand_version = -1
        self._operands: dict[bool, Any] = {}

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.matrix.device, self.dtype)
        result: Tensor = _LinearFunction.apply(x, self) if x.requires_grad else self.multiply(x)
        return result

    def multiply(self, x: Tensor, backward: bool = False) -> Tensor:
        y = shards.multiply_shards(x, self._matrices[backward], partial(self._multiply_local, backward=backward))
        return y if backward or self.bias is None else y.add_(self.bias)

    def _multiply_local(self, x: Tensor, matrix: Tensor, backward: bool) -> Tensor:
        return apply_linear(x, self._get_operand(matrix, backward)) if self.pack else _multiply_converted(x, matrix)

    def _has_packed_layout(self) -> bool:
        return _uses_onednn_linear(self.matrix.device, self.dtype)

    def _get_operand(self, matrix: Tensor, backward: bool) -> Any:
        with _operand_lock:
            if self._operand_version != self.matrix._version:
                self._operand_version, self._operands = self.matrix._version, {}
            if backward not in self._operands:
                self._operands[backward] = self._create_operand(matrix)
            return self._operands[backward]

    def _create_operand(self, matrix: Tensor) -> Any:
        return torch.ops.mkldnn._reorder_linear_weight(matrix.to(self.dtype).contiguous(), _PACK_FOR_ROWS)


class LowPrecisionHead(FrozenLinear):
    """GPT-2's logits are near -100, where bfloat16 steps by 0.5, so the part common to all tokens stays in float32.

    That takes a centred copy of the weight. A head that is too large for one computes in float32 instead.
    """

    _centered_version = -1

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.matrix.device)
        with _operand_lock:
            if self._centered_version != self.matrix._version:
                self._centered_version, self._parts = self.matrix._version, self._split_weight()
        linear, mean_row = self._parts
        logits = linear.forward(x)
        return logits if mean_row is None else logits.float().add_((x.float() * mean_row).sum(-1, keepdim=True))

    def _split_weight(self) -> tuple[FrozenLinear, Tensor | None]:
        if self.matrix.numel() > _MAX_CENTERED_SIZE:
            return FrozenLinear(self.matrix, self.bias, torch.float32), None
        mean_row = compute_mean_row(self.matrix)
        return FrozenLinear((self.matrix - mean_row).to(self.dtype), self.bias, self.dtype, self.pack), mean_row


class Int8Linear(FrozenLinear):
    """Multiplies in 8-bit integers, with a scale for each token and each output. The result is a few percent off."""

    def _has_packed_layout(self) -> bool:
        return True

    def _create_operand(self, matrix: Tensor) -> Any:
        values = matrix.to(torch.float32, copy=True)
        scales = _compute_max_abs(values) / _WEIGHT_LEVELS
        quantized = values.div_(scales).round_().to(torch.int8).contiguous()
        packed = torch.ops.onednn.qlinear_prepack(quantized, [_PACK_FOR_ROWS, quantized.shape[1]])
        return packed, scales[:, 0], torch.zeros(len(scales), dtype=torch.int64)

    def _multiply_local(self, x: Tensor, matrix: Tensor, backward: bool) -> Tensor:
        rows = x.flatten(0, -2)
        if len(rows) < (1 if self.pack else _MIN_QUANTIZED_ROWS):
            return _multiply_converted(x, matrix)
        if backward:
            return self._multiply_sparse(rows, matrix).view(*x.shape[:-1], -1)
        # A few inputs are so large that the others would quantise to zero. They stay in float32.
        outliers = rows.abs().amax(0).topk(min(_OUTLIER_COUNT, rows.shape[1])).indices
        y = self._multiply_quantized(rows.index_fill(1, outliers, 0), matrix, backward)
        y.addmm_(rows.index_select(1, outliers), matrix.T[outliers].float())
        return y.view(*x.shape[:-1], -1)

    def _multiply_sparse(self, gradients: Tensor, matrix: Tensor) -> Tensor:
        """Skip the tokens with negligible gradients. In bfloat16, finding them would cost more than it saves."""
        if len(gradients) <= 2 * _ROW_STEP:
            return self._multiply_quantized(gradients, matrix, backward=True)
        row_indices = _select_significant_rows(gradients)
        product = self._multiply_quantized(gradients.index_select(0, row_indices), matrix, backward=True)
        return product.new_zeros(len(gradients), product.shape[1]).index_copy_(0, row_indices, product)

    def _multiply_quantized(self, rows: Tensor, matrix: Tensor, backward: bool) -> Tensor:
        max_abs = _compute_max_abs(rows)
        # Converting through int32 is twice as fast.
        quantized = torch.addcmul(_ZERO_POINT, rows, 127 / max_abs).to(torch.int32).to(torch.uint8)

        def multiply(operand: Any) -> Tensor:
            y: Tensor = torch.ops.onednn.qlinear_pointwise(
                quantized, 1 / 127, 128, *operand, None, 1.0, 0, torch.float32, "none", [], ""
            )
            return y.mul_(max_abs)

        if self.pack:
            return multiply(self._get_operand(matrix, backward))
        return _map_blocks(matrix, lambda block: multiply(self._create_operand(block)))


def _multiply_converted(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T` in the dtype of `x`."""
    if matrix.dtype == x.dtype:
        return apply_linear(x, matrix)
    return _map_blocks(matrix, lambda block: apply_linear(x, block.to(x.dtype)))


def _map_blocks(matrix: Tensor, multiply: Callable[[Tensor], Tensor]) -> Tensor:
    """The results of `multiply` for blocks of rows of `matrix`, joined along their last dimension."""
    row_count = max(_ROW_STEP, (CPU_BLOCK_SIZE if matrix.is_cpu else GPU_BLOCK_SIZE) // max(1, matrix.shape[1]))
    row_count -= row_count % _ROW_STEP
    first = multiply(matrix[:row_count])
    if len(matrix) <= row_count:
        return first
    result = first.new_empty(*first.shape[:-1], len(matrix))
    for start in range(0, len(matrix), row_count):
        result[..., start : start + row_count] = multiply(matrix[start : start + row_count]) if start else first
    return result


def _compute_max_abs(rows: Tensor) -> Tensor:
    return torch.maximum(rows.amax(-1, keepdim=True), -rows.amin(-1, keepdim=True)).clamp_(min=_EPSILON)


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: FrozenLinear) -> Tensor:
        ctx.linear = linear
        return linear.multiply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.linear.multiply(gradient.contiguous(), backward=True), None


def _select_significant_rows(gradients: Tensor) -> Tensor:
    """The tokens whose gradients aren't negligible. Many between a subject and its answer are."""
    magnitudes, order = _compute_max_abs(gradients)[:, 0].sort(descending=True, stable=True)
    count = len(magnitudes) - int(
        (magnitudes[1:] <= _NEGLIGIBLE_GRADIENT * magnitudes[len(magnitudes) // 8].nan_to_num() + _EPSILON).sum()
    )
    return order[: count + -count % _ROW_STEP]


def _uses_onednn_linear(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        _has_onednn(device)
        and torch.cpu._is_avx512_supported()
        and dtype in (torch.float32, select_search_dtype(device))
    )


def _has_onednn(device: torch.device) -> bool:
    return device.type == "cpu" and bool(torch.backends.mkldnn.is_available())
