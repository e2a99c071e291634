"""Float32 arithmetic on weights that are held once, in their stored dtype.

For the duration of a call, `enable_float32_calls` replaces a module's matrices with `Float32View`s. The model's code
then takes the same paths as if it had been loaded in float32, and autograd saves the views instead of converted copies.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from surgery.runtime import shards
from surgery.runtime.numerics.kernels import multiply_float32

_aten = torch.ops.aten
_VIEW_OPERATIONS = {
    *(_aten.alias, _aten.detach, _aten.select, _aten.slice, _aten.split, _aten.unbind),
    *(_aten.permute, _aten.t, _aten.transpose),
}
_lock = threading.Lock()


class Float32View(Tensor):
    """A read-only float32 tensor whose values are those of `stored`, which has another dtype or is sharded.

    Products convert a block at a time, look-ups convert the selected rows, and slices are views again. Any other
    operation runs on a temporary float32 copy.
    """

    stored: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, stored: Tensor) -> "Float32View":
        view = Tensor._make_wrapper_subclass(
            cls, stored.shape, strides=stored.stride(), dtype=torch.float32, device=stored.device
        )
        view.stored = stored
        return view

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Float32View({self.stored!r})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kind, kwargs = operation.overloadpacket, kwargs or {}
        match args:
            case (Float32View() as view, *others) if kind in _VIEW_OPERATIONS:
                return tree_map_only(Tensor, cls, operation(view.stored, *others, **kwargs))
            case (x, Float32View() as matrix) if operation is _aten.mm.default:
                return multiply_float32(_convert(x), matrix.stored.T)
            case (bias, x, Float32View() as matrix) if operation is _aten.addmm.default and not kwargs:
                return multiply_float32(_convert(x), matrix.stored.T).add_(_convert(bias))
            case (x, Float32View() as matrices, ends) if kind is _aten._grouped_mm and (x.ndim, matrices.ndim) == (
                2,
                3,
            ):
                return _multiply_groups(x, matrices.stored, ends.tolist())
            case (Float32View() as table, indices, *_) if kind is _aten.embedding:
                return shards.select_rows(table.stored, indices).float()
            case (Float32View() as table, [Tensor() as indices]) if kind is _aten.index:
                return shards.select_rows(table.stored, indices).float()
        # In inference mode, `linear` and `matmul` arrive before they are expressed as the operations above.
        if (result := operation.decompose(*args, **kwargs) if _is_composite(operation) else None) is not None:
            return result
        if any(isinstance(value, cls) for value in _list_written(operation, args, kwargs)):
            raise RuntimeError(f"{operation} can't write to a weight during a forward pass: call `model.float()` first")
        return operation(*tree_map_only(cls, _convert, args), **tree_map_only(cls, _convert, kwargs))


def view_as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else Float32View(tensor)


def enable_float32_calls(model: nn.Module) -> None:
    """Make calls of `model`, and of each of its modules, compute in float32 whatever dtype its parameters have.

    A call that tracks a parameter's gradient converts that parameter to float32 for good, because most of an
    optimiser's steps would round away in 16 bits.
    """
    scope = _Scope()
    for module in model.modules():
        if next(module.parameters(), None) is not None:
            # This encloses the module's hooks, and leaves `forward` for others to replace.
            vars(module)["_call_impl"] = _Float32Call(module, scope)


def has_float32_calls(module: nn.Module) -> bool:
    return isinstance(vars(module).get("_call_impl"), _Float32Call)


@contextmanager
def use_float32_scope(module: nn.Module) -> Iterator[None]:
    """Give `module` the tensors that it has during a call."""
    with vars(module)["_call_impl"].use_scope() if has_float32_calls(module) else nullcontext():
        yield


class _Scope:
    """The calls of one model's modules that are in progress, on any thread, and the tensors that they replaced."""

    def __init__(self) -> None:
        self._depth = 0
        self._replaced: list[tuple[dict[str, Any], str, Tensor]] = []

    def enter(self, module: nn.Module) -> None:
        with _lock:
            self._depth += 1
            if self._depth == 1:
                self._replaced = list(_list_convertible(module))
                for table, name, tensor in self._replaced:
                    table[name] = _create_substitute(tensor)

    def exit(self) -> None:
        with _lock:
            self._depth -= 1
            while not self._depth and self._replaced:
                table, name, tensor = self._replaced.pop()
                table[name] = tensor


class _Float32Call:
    def __init__(self, module: nn.Module, scope: _Scope) -> None:
        # A reference cycle would keep the weights in memory until the next full garbage collection.
        self._module, self._scope = weakref.ref(module), scope

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self._scope)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.use_scope() as module:
            return type(module)._call_impl(module, *args, **kwargs)

    @contextmanager
    def use_scope(self) -> Iterator[Any]:
        module: Any = self._module()
        try:
            self._scope.enter(module)
            yield module
        finally:
            self._scope.exit()


def _list_convertible(root: nn.Module) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
    for module in root.modules():
        for table in (module._parameters, module._buffers):
            for name, tensor in table.items():
                if tensor is not None and tensor.dtype != torch.float32 and tensor.is_floating_point():
                    yield table, name, tensor


def _create_substitute(tensor: Tensor) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        if isinstance(tensor, nn.Parameter) and tensor.dtype.itemsize < 4:
            tensor.data = tensor.data.float()
        return tensor.float()
    substitute = Float32View(tensor.detach()) if tensor.ndim > 1 else tensor.float()
    substitute._is_param = isinstance(tensor, nn.Parameter)  # For `get_parameter`.
    return substitute


def _convert(tensor: Tensor) -> Tensor:
    return shards.gather_whole(tensor.stored).float() if isinstance(tensor, Float32View) else tensor


def _multiply_groups(x: Tensor, matrices: Tensor, ends: list[int]) -> Tensor:
    """Each run of rows of `x`, up to its end in `ends`, times its own matrix of `matrices` [groups, in, out]."""
    result = x.new_zeros(len(x), matrices.shape[2])
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if end > start:
            result[start:end] = multiply_float32(x[start:end], matrices[group].T)
    return result


def _is_composite(operation: Any) -> bool:
    return bool(operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def _list_written(operation: Any, args: Any, kwargs: Any) -> Iterator[object]:
    for index, argument in enumerate(operation._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield args[index] if index < len(args) else kwargs.get(argument.name)
