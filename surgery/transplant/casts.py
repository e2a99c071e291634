"""Conversion among the floating-point dtypes."""

__lazy_modules__ = ["surgery.transplant.evaluation"]

from ledger import DTYPES, UsageError
from surgery.architectures.neuron_layouts import FLOAT_DTYPES
from surgery.transplant.evaluation import map_elementwise
from surgery.transplant.expressions import Computed, Expression, Operation

CAST = Operation("cast", lambda expression, operands, _: map_elementwise(expression, operands, lambda _, block: block))

_DTYPE_NAMES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32", "fp64": "F64"} | {
    str(name).lower(): dtype for dtype in FLOAT_DTYPES for name in (dtype, DTYPES[dtype][1])
}


def parse_dtype(name: str) -> str:
    """The stored dtype for a name such as `bfloat16`, `bf16` or `torch.bfloat16`."""
    if (dtype := _DTYPE_NAMES.get(name.lower().removeprefix("torch."))) is None:
        raise UsageError(f"can't cast to {name}: use float64, float32, float16 or bfloat16")
    return dtype


def cast_expression(expression: Expression, dtype: str) -> Expression:
    if expression.dtype == dtype:
        return expression
    if expression.dtype not in FLOAT_DTYPES or dtype not in FLOAT_DTYPES:
        raise UsageError(f"can't cast {expression.dtype} to {dtype}: casts are among {', '.join(FLOAT_DTYPES)}")
    return Computed(dtype, expression.shape, CAST, {"dtype": dtype}, (expression,))


def match_dtype(name: str, expression: Expression, dtype: str, allow_cast: bool) -> Expression:
    """A donor's `expression` in the `dtype` of the target tensor `name`."""
    if expression.dtype != dtype and not allow_cast:
        raise UsageError(
            f"{name} is {dtype} here and {expression.dtype} in the donor, and a cast isn't a copy. "
            "`cast = true` converts it, and the result is measured, not certified"
        )
    return cast_expression(expression, dtype)
