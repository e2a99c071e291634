"""The evaluator that `ledger verify --deep` finds through the entry point `ledger.evaluators`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ledger import Json, view_bytes
from surgery.transplant.evaluation import evaluate_expression
from surgery.transplant.expressions import Computed, Expression, Sliced, Supplied
from surgery.transplant.merges import parents, vocabulary
from surgery.transplant.steps.registry import STEPS

_OPERATIONS = {
    operation.name: operation
    for operation in (*(op for step in STEPS for op in step.operations), vocabulary.ALIGN_ROWS, parents.FOLD_ADAPTER)
}


def replay_derivation(node: Json, read_leaf: Callable[[Json], Any]) -> memoryview:
    """The bytes that an entry of a record's `details.made` gives. `read_leaf` returns the bytes of a leaf."""
    return view_bytes(evaluate_expression(_parse_node(node, read_leaf), "the tensor"))


def _parse_node(node: Json, read_leaf: Callable[[Json], Any]) -> Expression:
    """The inverse of `plan.TransplantPlan.serialize_expression`."""
    dtype, shape = node["dtype"], tuple(node["shape"])
    if "op" not in node:
        return Supplied(dtype, shape, partial(read_leaf, node))
    operands = tuple(_parse_node(child, read_leaf) for child in node["inputs"])
    if node["op"] != "slices":
        return Computed(dtype, shape, _OPERATIONS[node["op"]], node, operands)
    slices = {
        target_index: (operand, source_index)
        for operand, (take, put) in zip(operands, node["maps"], strict=True)
        for source_index, target_index in zip(take, put, strict=True)
    }
    return Sliced(dtype, shape, node["axis"], tuple(slices[index] for index in range(shape[node["axis"]])))
