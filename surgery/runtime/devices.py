"""Where a model's weights go: on one device, or spread over several by an accelerate device map.

Each process has one primary device, that of the model's first weight. Whatever is computed from the model is moved
there, so that no other code has to know which device a layer is on.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ledger import Refused, UsageError
from surgery.errors import Unsupported

type Device = str | torch.device | Mapping[str, int | str | torch.device] | None
"""A torch device, one of `STRATEGIES`, or devices by module name (also as JSON). None is CUDA if it is there."""
type DeviceMap = torch.device | str | dict[str, torch.device]

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
CPU = torch.device("cpu")


def resolve_device(device: Device) -> DeviceMap:
    """A `device_map` for transformers, whose devices are known to work."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if isinstance(device, str) and device.lstrip().startswith("{"):
        try:
            device = dict(json.loads(device))
        except ValueError as error:
            raise UsageError(f"can't read the device map as JSON: {error}") from None
    if isinstance(device, Mapping):
        devices = {name: _resolve_single_device(value) for name, value in device.items()}
        if not devices:
            raise UsageError("the device map is empty")
        if CPU in devices.values() and len(set(devices.values())) > 1:
            raise _create_offload_error("the CPU")
        return devices
    if device in STRATEGIES:
        return str(device)
    if device == "cuda" and (rank := os.environ.get("LOCAL_RANK", "")).isdigit() and torch.cuda.is_available():
        device = f"cuda:{int(rank) % torch.cuda.device_count()}"
    return _resolve_single_device(device)


def require_resident(model: nn.Module) -> None:
    """accelerate leaves a meta tensor for an offloaded weight, which could be neither checked nor edited."""
    if offloaded_name := next((name for name, value in model.named_parameters() if value.is_meta), None):
        raise _create_offload_error(f"the CPU or the disk, starting at {offloaded_name},")


def get_dispatch_hooks(model: nn.Module) -> list[Any]:
    """accelerate's hooks, which take each module's inputs to its device. A model on one device has none."""
    return [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]


def route_output_to_primary_device(model: Any) -> None:
    """Make a spread model's decoder end on the primary device, which holds the indices of the requested logits."""
    if not get_dispatch_hooks(model):
        return
    from accelerate.hooks import remove_hook_from_module
    from accelerate.utils import send_to_device

    # The outermost hook would take those positions to any one of the devices.
    remove_hook_from_module(model)
    primary_device = model.device
    model.get_decoder().register_forward_hook(lambda _, __, output: send_to_device(output, primary_device))


def require_float32(device: torch.device) -> None:
    """Raise `Refused` if torch is set to compute float32 products on `device` in a lower precision.

    A measurement made that way wouldn't describe the stored weights.
    """
    precision = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul.fp32_precision
    # A CPU without AMX-FP16 ignores the TF32 setting.
    if precision == "bf16" or (precision == "tf32" and (device.type == "cuda" or torch.cpu._is_amx_fp16_supported())):
        raise Refused(
            f"float32 matrix products are set to {precision.upper()}, and measurements need full precision: "
            'call torch.set_float32_matmul_precision("highest")'
        )
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        raise Refused("autocast is enabled, and measurements need float32: call this outside `torch.autocast`")


@contextmanager
def use_deterministic_algorithms(device: torch.device) -> Iterator[None]:
    """Choose the CUDA kernels that sum in a fixed order. torch has one such setting for the whole process."""
    if device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        yield
        return
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _resolve_single_device(name: int | str | torch.device) -> torch.device:
    if name in ("disk", "meta"):
        raise _create_offload_error("the disk")
    try:
        return torch.empty(0, device=f"cuda:{name}" if isinstance(name, int) else name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        raise UsageError(f"can't use the device {name}: {str(error).splitlines()[0]}") from None


def _create_offload_error(destination: str) -> Unsupported:
    return Unsupported(f"offloading weights to {destination} isn't supported: use more GPUs, or the device cpu alone")
