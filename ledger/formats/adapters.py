"""An adapter-only directory loads another model's weights, so its records bind the state of that base."""

__lazy_modules__ = ["huggingface_hub"]

import os
from pathlib import Path

import huggingface_hub

from ledger.core.segments import Json, compute_sha256
from ledger.errors import FormatError
from ledger.formats.checkpoint import read_headers
from ledger.formats.directory_scan import list_files
from ledger.formats.loader_rules import ADAPTER_CONFIG_NAME, CONFIG_NAME, LoaderRules

BASE_DETAIL = "adapter_base"


def get_base_name(rules: LoaderRules) -> str:
    return str(rules.read_config(ADAPTER_CONFIG_NAME).get("base_model_name_or_path"))


def _find_base_directory(name: str, revision: object) -> Path | None:
    """Where a loader finds the base on this machine: a directory, or the Hub client's cache. Nothing is fetched."""
    if os.path.isfile(os.path.join(name, CONFIG_NAME)):
        return Path(name) if name else None

    try:
        config = huggingface_hub.try_to_load_from_cache(
            name, CONFIG_NAME, revision=revision if isinstance(revision, str) else None
        )
    except ValueError:  # `name` is a path, and no Hub id.
        return None
    return Path(config).parent if isinstance(config, str) else None


def measure_base(rules: LoaderRules) -> Json | None:
    """The digests of the base's config and loaded tensors. None if no base in safetensors is on this machine."""
    name = get_base_name(rules)
    directory = _find_base_directory(name, rules.read_config(ADAPTER_CONFIG_NAME).get("revision"))
    if directory is None:
        return None
    try:
        files = {path for path, regular in list_files(directory).items() if regular}
        weights = LoaderRules(files, lambda path: (directory / path).read_bytes()).list_weight_files()
    except FormatError:
        return None
    listing = read_headers(directory, {path: path in files for path in weights})
    if listing.problems or not weights:
        return None
    config_digest = compute_sha256((directory / CONFIG_NAME).read_bytes())
    return {"name": name, "config": config_digest, "weights": listing.scan()[0].fingerprint()}
