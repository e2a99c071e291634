"""Load a directory with transformers' loader, into a model that holds each weight once, in its stored dtype."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoTokenizer
from transformers.utils import logging

from ledger import LedgerError, StrPath, UsageError
from surgery.architectures.construction import get_auto_class, load_config
from surgery.errors import reject_peft_adapter
from surgery.models import sharding
from surgery.runtime import devices
from surgery.runtime.devices import Device
from surgery.runtime.numerics.upcast import enable_float32_calls

# The reference implementations of recurrent layers are the ones that compute in float32 on any device.
logging.get_logger("transformers.integrations.hub_kernels").addFilter(
    lambda record: "falling back to its reference" not in record.getMessage()
)


def load_model(directory: StrPath, device: Device = "cpu", mesh: Any = None) -> Any:
    """The directory's language model, frozen and in evaluation mode. No code is downloaded or unpickled.

    Each parameter has the dtype that it is stored in, and calls compute in float32, which represents every float16 and
    bfloat16 value exactly. With a `mesh` of ranks, this rank loads only its shard of each matrix.
    """
    device_map = devices.resolve_device(device)
    with _translate_load_errors(directory, "model"):
        reject_peft_adapter(str(directory), [path.name for path in Path(directory).iterdir()])
        model_class, config = _select_model_class(load_config(directory))
        model, loading_info = _create_loader_class(model_class, mesh).from_pretrained(
            directory,
            config=config,
            dtype="auto",  # Only for planning a device map, as `_create_loader_class` keeps the stored dtypes.
            device_map=None if device_map == devices.CPU else device_map,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,
            local_files_only=True,
            output_loading_info=True,
        )
    model.__class__ = model_class
    if missing := sorted(loading_info["missing_keys"]):
        raise UsageError(f"{directory} lacks {len(missing)} of {type(model).__name__}'s weights, such as {missing[0]}")
    devices.require_resident(model)
    model.eval().requires_grad_(False)
    if mesh is not None:
        sharding.wrap_shards(model)
    if any(value.dtype != torch.float32 for value in model.state_dict().values() if value.is_floating_point()):
        enable_float32_calls(model)
    return model


def load_tokenizer(directory: StrPath) -> Any:
    with _translate_load_errors(directory, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False, local_files_only=True)
    # Without tokenizer files, transformers builds one that has its special tokens and nothing else.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{directory} has no tokenizer files")
    return tokenizer


def _select_model_class(config: Any) -> tuple[Any, Any]:
    """The class that the auto class would choose, and the section of `config` that it takes."""
    if (model_class := get_auto_class(config)._model_mapping.get(type(config), None)) is None:
        raise ValueError(f"{config.model_type} isn't a causal language model")
    is_text_only = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_text_only else config


def _create_loader_class(model_class: Any, mesh: Any) -> Any:
    """A subclass whose `from_pretrained` neither converts tensors nor maps files, for which it has no options.

    Mapped pages would count twice in the peak memory, and the ledger must copy a mapped file whole to change it.
    """

    def load_weights(model: Any, _state: None, paths: list[str], load_config: Any, **options: Any) -> Any:
        for buffer in model.buffers():  # Those that aren't stored, such as Gemma's embedding scale, are filled later.
            if buffer.is_floating_point():
                buffer.data = buffer.float()
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt", backend="pread")) for path in paths]
            slices = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
            if mesh is not None:
                sharding.shard_parameters(model, slices, mesh)
            load_config = dataclasses.replace(load_config, dtype_plan={"*": None})
            return model_class._load_pretrained_model(model, slices, paths, load_config, **options)

    # transformers finds a model's conversions and source file by these names.
    namespace = {"__module__": model_class.__module__, "_load_pretrained_model": staticmethod(load_weights)}
    return type(model_class.__name__, (model_class,), namespace)


@contextmanager
def _translate_load_errors(directory: StrPath, component: str) -> Iterator[None]:
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except (LedgerError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # A damaged file can raise any type, and tokenizers raises a bare Exception.
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"can't load the {component} in {directory}: {type(error).__name__}: {cause}") from error
    finally:
        if had_progress_bars:
            logging.enable_progress_bar()
