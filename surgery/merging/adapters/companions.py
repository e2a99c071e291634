"""The changes to `config.json` and the tokenizer's files that go with an adapter's tensors."""

import copy
import json
from collections.abc import Mapping

from ledger import Donor, Json, Refused
from surgery.architectures.config import get_text_config
from surgery.architectures.tensor_names import get_vocabulary_role
from surgery.merging.adapters.updates import TensorUpdate

MODEL_CONFIG_NAME = "config.json"

_TOKENIZER_CONFIG_NAME = "tokenizer_config.json"
# A loader prefers each of these to tokenizer_config.json or a vocabulary, so the model's own would be stale.
_OVERRIDING_FILES = (
    *("tokenizer.json", "added_tokens.json", "special_tokens_map.json", "chat_template.jinja"),
    _TOKENIZER_CONFIG_NAME,
)
_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt", "spiece.model")


def plan_files(
    model: Donor, adapter: Donor, config: Json, updates: Mapping[str, TensorUpdate], is_untied: bool, notes: list[str]
) -> dict[str, bytes | None]:
    """New contents by path, or None to remove a file. Appends to `notes` what the user should know of them."""
    new_config, files = copy.deepcopy(config), {}
    sections = (new_config, get_text_config(new_config))
    if is_untied:
        for section in sections:
            section["tie_word_embeddings"] = False
        notes.append("The output head now differs from the embedding, so config.json no longer ties them")
    if (size := _find_vocabulary_size(model, updates)) is not None:
        for section in sections:
            if "vocab_size" in section or section is sections[1]:
                section["vocab_size"] = size
        notes.append(f"The vocabulary now has {size:,} rows")
    if new_config != config:
        files[MODEL_CONFIG_NAME] = (json.dumps(new_config, indent=2) + "\n").encode()

    # Tokens may also have been added in rows that were padding, without resizing.
    has_new_rows = any(get_vocabulary_role(u.base) and (u.replacement or u.rows) for u in updates.values())
    if _TOKENIZER_CONFIG_NAME not in adapter.files:
        if size is not None:
            notes.append("The adapter has no tokenizer: commit the one that it was trained with")
        return dict(files)
    tokenizer_files = _diff_tokenizer_files(model, adapter)
    if tokenizer_files and has_new_rows:
        notes.append("The tokenizer is now the adapter's")
        return tokenizer_files | files
    if any(path.startswith("chat_template") and data for path, data in tokenizer_files.items()):
        notes.append("The adapter has its own chat_template.jinja, which isn't copied")
    return dict(files)


def _find_vocabulary_size(model: Donor, updates: Mapping[str, TensorUpdate]) -> int | None:
    """The new number of rows, if it changes. Raises `Refused` if it would leave a vocabulary tensor behind."""
    resized = [update for update in updates.values() if update.shape != model.tensor_specs[update.base].shape]
    if not resized:
        return None
    size, old_size = resized[0].shape[0], model.tensor_specs[resized[0].base].shape[0]
    shapes = {name: spec.shape for name, spec in model.tensor_specs.items() if spec.shape[:1] == (old_size,)}
    for name, shape in (shapes | {name: update.shape for name, update in updates.items()}).items():
        if get_vocabulary_role(name) and shape[0] != size:
            raise Refused(
                f"the adapter resizes {resized[0].base} to {size} rows, and {name} would have {shape[0]}. "
                "Save the adapter with `save_embedding_layers=True`"
            )
    return size


def _diff_tokenizer_files(model: Donor, adapter: Donor) -> dict[str, bytes | None]:
    def read_optional(donor: Donor, path: str) -> bytes | None:
        return donor.read_file(path) if path in donor.files else None

    paths = [*_OVERRIDING_FILES, *(path for path in _VOCABULARY_FILES if path in adapter.files)]
    paths += sorted({path for path in (*model.files, *adapter.files) if path.startswith("additional_chat_templates/")})
    return {path: data for path in paths if (data := read_optional(adapter, path)) != read_optional(model, path)}
