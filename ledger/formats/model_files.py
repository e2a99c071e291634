"""The files of a directory that make up the model, without the state of the run that trained it."""

from pathlib import Path

from ledger.formats.directory_scan import list_files
from ledger.formats.loader_rules import LoaderRules
from ledger.formats.training_state import is_training_state


def list_model_files(directory: Path) -> list[str]:
    """List the regular files of `directory` that aren't ignored, training state or intermediate checkpoints.

    Args:
        directory: A model directory or a Trainer checkpoint.

    Returns:
        The paths, relative to `directory`.
    """
    files = {path: None for path, is_regular in list_files(directory).items() if is_regular}
    rules = LoaderRules(files, lambda path: (directory / path).read_bytes())
    return [path for path in files if not is_training_state(path, rules)]
