"""The merged model's tokenizer, from the config's `tokenizer` or `tokenizer_source`."""

__lazy_modules__ = ["surgery.models.loading"]

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from ledger import UsageError
from surgery.models.loading import load_tokenizer
from surgery.transplant.merges.parents import TOKENIZER_FILE, Parent

_HINT = "Add `tokenizer: {source: union}` or `tokenizer: {source: base}` to the config, to match rows by token"


class MergedTokenizer(NamedTuple):
    files: dict[str, bytes]
    token_ids: dict[str, int]
    parent_token_ids: dict[Parent, dict[str, int]]


def build_tokenizer(
    source: Parent, parents: Sequence[Parent], is_union: bool, new_tokens: Sequence[str]
) -> MergedTokenizer:
    """The tokenizer of `source`, with `new_tokens` and, if `is_union`, every token of `parents` appended."""
    tokenizers = {parent: _load_tokenizer(parent) for parent in dict.fromkeys([source, *parents])}
    parent_token_ids = {parent: tokenizer.get_vocab() for parent, tokenizer in tokenizers.items()}
    result = tokenizers[source]
    additions: dict[str, Any] = {}
    for parent in parents if is_union else ():
        added_tokens, row_count = tokenizers[parent].added_tokens_decoder, parent.vocabulary_size
        for token, token_id in sorted(parent_token_ids[parent].items(), key=lambda item: item[1]):
            if row_count is None or token_id < row_count:
                additions.setdefault(token, added_tokens.get(token_id, token))
    additions |= {token: token for token in new_tokens if token not in additions}
    additions = {token: added for token, added in additions.items() if token not in parent_token_ids[source]}
    if not additions:
        return MergedTokenizer(source.read_files(TOKENIZER_FILE), parent_token_ids[source], parent_token_ids)
    result.add_tokens(list(additions.values()))
    with TemporaryDirectory() as directory:
        result.save_pretrained(directory)
        paths = (path for path in Path(directory).rglob("*") if path.is_file())
        files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
    return MergedTokenizer(files, result.get_vocab(), parent_token_ids)


def _load_tokenizer(parent: Parent) -> Any:
    """From a copy of its files, which may be those of an earlier revision or of an adapter."""
    with TemporaryDirectory() as directory:
        for path, data in (
            parent.read_files(TOKENIZER_FILE) | {"config.json": json.dumps(parent.config).encode()}
        ).items():
            Path(directory, path).parent.mkdir(exist_ok=True, parents=True)
            Path(directory, path).write_bytes(data)
        try:
            return load_tokenizer(directory)
        except UsageError as error:
            raise UsageError(str(error).replace(directory, parent.name)) from None


def require_aligned_vocabularies(template: Parent, parents: Sequence[Parent]) -> None:
    """Raise `UsageError` if merging rows by index would mix different tokens.

    A fine-tune often renames reserved added tokens, or gives unused rows a token. Neither moves a row.
    """
    template_files = template.read_files(TOKENIZER_FILE)
    for parent in (parent for parent in parents if parent is not template):
        files = parent.read_files(TOKENIZER_FILE)
        path = next(
            (p for p in ("tokenizer.json", "vocab.json", "tokenizer.model") if p in files and p in template_files), ""
        )
        if files.get(path) == template_files.get(path):
            continue
        if path == "tokenizer.model":
            raise UsageError(f"{template.name} and {parent.name} have different files {path}. {_HINT}")
        (token_ids, added), (other_ids, other_added) = (
            _parse_token_ids(model, contents, path) for model, contents in ((template, template_files), (parent, files))
        )
        other_tokens = {token_id: token for token, token_id in other_ids.items()}
        for token, token_id in token_ids.items():
            is_renamed = token in added and other_tokens.get(token_id) in other_added
            if other_ids.get(token, token_id) != token_id or (
                other_tokens.get(token_id, token) != token and not is_renamed
            ):
                raise UsageError(
                    f"token {token_id} is {token!r} in {template.name} and {other_tokens.get(token_id)!r} "
                    f"in {parent.name}. {_HINT}"
                )


def create_row_count_error(name: str, row_counts: Mapping[str, int]) -> UsageError:
    counts = ", ".join(f"{count:,} in {parent}" for parent, count in row_counts.items())
    return UsageError(f"the rows of {name} number {counts}. {_HINT}")


def _parse_token_ids(parent: Parent, files: Mapping[str, bytes], path: str) -> tuple[dict[str, int], dict[str, int]]:
    """The ids of all tokens, and of the added ones."""
    try:
        fields = json.loads(files[path])
        if path == "vocab.json":
            table, added = fields, json.loads(files.get("added_tokens.json", b"{}"))
        else:
            table, added = fields["model"]["vocab"], {t["content"]: t["id"] for t in fields.get("added_tokens") or ()}
        return (table if isinstance(table, dict) else {row[0]: index for index, row in enumerate(table)}) | added, added
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise UsageError(f"can't read {path} of {parent.name}: {error!r}") from None
