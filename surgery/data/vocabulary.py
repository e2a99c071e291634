"""Whether two models map each id to the same token. Equal shapes don't show that."""

import json

import ledger
from ledger import UsageError

_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "added_tokens.json", "tokenizer.model", "vocab.txt")


def label_checkpoints(first: ledger.Donor, second: ledger.Donor) -> tuple[str, str]:
    """Names for a message, which differ even for two revisions of one model or two directories of one name."""

    def create_label(checkpoint: ledger.Donor) -> str:
        if first.name != second.name:
            return checkpoint.name
        name = checkpoint.name if first.folder == second.folder else str(checkpoint.folder)
        return f"revision {checkpoint.record.number} of {name}" if checkpoint.record else name

    return create_label(first), create_label(second)


def require_same_vocabulary(first: ledger.Donor, second: ledger.Donor) -> None:
    """Raise `UsageError`, naming the first token that differs, unless both tokenizers have the same vocabulary."""
    files = [
        {path: model.read_file(path) for path in _TOKENIZER_FILES if path in model.files} for model in (first, second)
    ]
    if files[0] == files[1]:
        return
    labels = label_checkpoints(first, second)
    for label, contents in zip(labels, files, strict=True):
        if not contents:
            raise UsageError(f"{label} has no tokenizer files, so its vocabulary can't be checked: add them")
    first_table, second_table = _parse_vocabulary(labels[0], files[0]), _parse_vocabulary(labels[1], files[1])
    if first_table is None or second_table is None:
        # Without a table on both sides, the tokenizers' own files have to be the same.
        shared = [path for path in _TOKENIZER_FILES[3:] if all(path in contents for contents in files)]
        if shared and all(files[0].get(path) == files[1].get(path) for path in (*shared, "added_tokens.json")):
            return
        raise UsageError(f"the vocabularies of {labels[0]} and {labels[1]} differ")
    if first_table != second_table:
        index = min(
            index
            for index in first_table.keys() | second_table.keys()
            if first_table.get(index) != second_table.get(index)
        )
        tokens = [repr(table[index]) if index in table else "absent" for table in (first_table, second_table)]
        raise UsageError(
            f"the vocabularies differ: token {index} is {tokens[0]} in {labels[0]} and {tokens[1]} in {labels[1]}"
        )


def _parse_vocabulary(model_label: str, files: dict[str, bytes]) -> dict[int, str] | None:
    try:
        if "tokenizer.json" in files:
            fields = json.loads(files["tokenizer.json"])
            table = fields["model"]["vocab"]
            ids = table if isinstance(table, dict) else {row[0]: index for index, row in enumerate(table)}
            ids |= {added["content"]: added["id"] for added in fields.get("added_tokens") or ()}
        elif "vocab.json" in files:
            ids = json.loads(files["vocab.json"]) | json.loads(files.get("added_tokens.json", b"{}"))
        else:
            return None
        return {int(index): token for token, index in ids.items()}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UsageError(f"can't read the vocabulary of {model_label}: {error!r}") from None
