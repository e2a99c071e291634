"""Resolves a model's source: a directory, or a repository on the Hugging Face Hub."""

__lazy_modules__ = ["huggingface_hub"]

import os
import re
from pathlib import Path

import huggingface_hub

from ledger.errors import UsageError
from ledger.utils.paths import StrPath

_REPOSITORY = re.compile(r"(?P<id>(?:\w[\w.-]*/)?\w[\w.-]*)(?:@(?P<revision>\S+))?")
# The same weights for other frameworks. They would triple the download, and no edit would reach them.
OTHER_FORMATS = [
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.tflite", "*.gguf", "*.onnx", "*.onnx_data"),
    *("*.bin.index.json", "*.h5.index.json", "*.msgpack.index.json", "onnx/*", "coreml/*", "openvino/*", "original/*"),
    "runs/*",
]


def locate_model(source: StrPath) -> tuple[Path, str]:
    """The directory that holds `source`, and a name for it that is fit to publish: a Hub id gets its commit."""
    if os.path.isdir(source):  # Unlike Path, this doesn't take an empty string for the working directory.
        directory = Path(source).resolve()
        return directory, get_cached_hub_id(directory) or directory.name
    match = _REPOSITORY.fullmatch(source) if isinstance(source, str) else None
    if match is None or Path(source).exists():
        raise UsageError(f"{os.fspath(source)!r} is neither a directory nor a Hub id such as openai-community/gpt2")

    try:
        directory = Path(
            huggingface_hub.snapshot_download(match["id"], revision=match["revision"], ignore_patterns=OTHER_FORMATS)
        )
    except Exception as error:  # The client's errors share no base class but this.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise UsageError(f"{source} isn't a directory, and the Hub didn't supply it: {reason}") from None
    return directory, f"{match['id']}@{directory.name}"


def require_outside_hub_cache(directory: Path) -> None:
    if get_cached_hub_id(directory):
        raise UsageError(
            f"{directory} is in the Hub client's cache, which other programs share. "
            "Track a copy: `ledger init NEW_DIR --from` that directory or its Hub id"
        )


def get_cached_hub_id(directory: Path) -> str | None:
    """The Hub id and commit of a directory in the Hub client's cache."""
    match = re.search(r"/models--([^/]+)/snapshots/([^/]+)", directory.as_posix())
    return match and f"{match[1].replace('--', '/')}@{match[2]}"
