"""The files with which training resumes, which `publish` leaves out."""

import re
from pathlib import Path

from ledger.core.paths import LEDGER_DIRECTORY
from ledger.formats.loader_rules import LoaderRules
from ledger.utils.documents import decode_json

OMITTED_LIST = f"{LEDGER_DIRECTORY}/omitted.json"
"""In a published copy, the recorded files that were left out. It is unsigned, so it exempts only training state."""

_TRAINING_STATE = re.compile(
    r"""
      (.*/)?( ([\w-]+-)?(optimizer|scheduler|scaler|rng_state|random_states|sampler|custom_checkpoint)([_-][\w-]+)?
                \.(pt|pth|bin|pkl|safetensors)
            | optimizer\.pt.* | training_args\.bin | trainer_state\.json | pytorch_model_fsdp(_\d+)?\.bin
            | events\.out\.tfevents\..* )
    | (.*/)?(checkpoint-\d+|global_step\d+|optimizer_\d+|pytorch_model_fsdp_\d+)/.*
    """,
    re.VERBOSE,
)


def is_training_state(path: str, rules: LoaderRules) -> bool:
    """Whether `path` is optimizer, scheduler or random state, or part of an intermediate checkpoint."""
    if not _TRAINING_STATE.fullmatch(path) or path in rules.references:
        return False
    if "/" not in path:
        return path not in rules.list_weight_files()
    # Where only the intermediate checkpoints hold weights, they are the model.
    has_own_weights = any(map(rules.list_weight_files, rules.components))
    return not rules.is_read(path) and (has_own_weights or not path.endswith((".safetensors", ".json")))


def read_omitted_list(directory: Path) -> list[str]:
    """The paths that `publish` recorded as omitted from `directory`. A damaged list counts as empty."""
    path = directory / OMITTED_LIST
    try:
        return decode_json(path.read_bytes(), list[str]) if path.is_file() else []
    except ValueError:
        return []
