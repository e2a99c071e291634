"""Digests of the data and functions that a trial's declaration signs.

A dataclass is hashed with its class name and field order, and one of our functions with its name. Users' declarations
hold these digests, so a rename must keep the signed name. tests/surgery/test_stored_formats.py pins them.
"""

import dataclasses
import dis
import functools
import hashlib
import inspect
import marshal
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor

from ledger import UsageError, array_to_bytes

# The names under which renamed functions are signed.
_SIGNED_NAMES = {
    "compute_next_token_loss": "next_token_loss",
    "compute_window_losses": "window_losses",
    "_check_answers": "_answered",
}


def compute_digest(value: object) -> str:
    """SHA-256 of data, or of a function's source with the values that it is bound to or reads by name."""
    hasher = hashlib.sha256()
    for chunk in _serialize(value):
        hasher.update(b"%d:" % len(chunk))
        hasher.update(chunk)
    return hasher.hexdigest()


_SCALAR = str | bytes | int | float | np.generic | Path | range | None


def _serialize(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, _SCALAR):
        yield repr(value).encode()
    elif isinstance(value, Tensor | np.ndarray):
        data, *dtype_and_shape = array_to_bytes(value)
        yield from (repr(dtype_and_shape).encode(), data)
    elif isinstance(value, Mapping):
        yield from _serialize(sorted(value.items(), key=lambda item: repr(item[0])))
    elif isinstance(value, Sequence):
        yield b"[%d" % len(value)
        for item in value:
            yield from _serialize(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _serialize([type(value).__name__, _get_field_values(value)])
    elif isinstance(value, functools.partial):
        bound = [*enumerate(value.args), *value.keywords.items()]
        yield from _serialize([value.func, [pair for pair in bound if _is_data(pair[1])]])
    elif callable(value):
        yield from _serialize(_describe_function(inspect.unwrap(value)))
    else:
        raise UsageError(f"can't sign data of type {type(value).__name__}: use tensors, text, numbers, lists and dicts")


def _get_field_values(value: Any) -> list[object]:
    return [getattr(value, field.name) for field in dataclasses.fields(value) if field.compare]


def _is_data(value: object, *, bound: bool = True) -> bool:
    """Lists, dicts and functions count only where they are `bound` as arguments: one reached by name may be a log."""
    if isinstance(value, Tensor | np.ndarray):
        return isinstance(value, Tensor) or value.dtype.kind in "biuf"
    if getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False):
        return _is_data(tuple(_get_field_values(value)), bound=bound)
    if isinstance(value, tuple) or (bound and isinstance(value, list | dict)):
        return all(_is_data(item, bound=bound) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, _SCALAR) or (bound and inspect.isfunction(value))


def _describe_function(function: Any) -> list[object]:
    function = function.__func__ if inspect.ismethod(function) else function
    if not inspect.isfunction(function):
        name, call = getattr(function, "__qualname__", type(function).__qualname__), type(function).__call__
        attributes = {
            key: value for key, value in getattr(function, "__dict__", {}).items() if _is_data(value, bound=False)
        }
        return (
            [name, _describe_function(call), attributes]
            if inspect.isfunction(call) and not isinstance(function, type)
            else [name]
        )
    if str(function.__module__).startswith("surgery."):  # An upgrade mustn't turn a declared trial into another one.
        return [_SIGNED_NAMES.get(function.__name__, function.__name__)]
    try:
        text: str | bytes = inspect.getsource(function)
    except (OSError, SyntaxError, tokenize.TokenError):  # Typed at a prompt, or given to `exec`.
        text = marshal.dumps(function.__code__.replace(co_filename="", co_firstlineno=1), 2)
    variables = dict(inspect.getclosurevars(function).nonlocals) | {
        name: function.__globals__[name]
        for name in _list_global_names(function.__code__)
        if name in function.__globals__
    }
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return [text, {k: v for k, v in variables.items() if _is_data(v, bound=False)}, list(filter(_is_data, defaults))]


def _list_global_names(code: CodeType) -> Iterator[str]:
    """`getclosurevars` would miss those in inner functions, and take an attribute for a global of the same name."""
    yield from (instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _list_global_names(inner) if isinstance(inner, CodeType) else ()
