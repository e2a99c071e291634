"""Put each parent's embedding and output head in the order of the merged tokenizer."""

__lazy_modules__ = ["numpy"]

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import ledger
from ledger import Json, UsageError
from surgery.architectures.config import get_setting
from surgery.merging.backends import Backend
from surgery.merging.config import TokenConfig, TokenizerConfig, ZeroEmbedding
from surgery.transplant.expressions import Computed, Expression, Operation
from surgery.transplant.merges.parents import Parent, ParentRegistry
from surgery.transplant.merges.tokenizers import build_tokenizer
from surgery.transplant.selectors import to_list
from surgery.transplant.steps.merging import promote_dtypes

type RowSources = list[tuple[Parent, int]]
"""The rows whose mean is a token's row. No sources give zeros."""

_SPECIAL_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def _align_rows(expression: Computed, operands: list[Any], _: Backend) -> Any:
    """`runs` lists a row count and sources, each an operand and its first row. Further rows get the mean of all."""
    result, end = np.zeros(expression.shape, ledger.NUMPY_DTYPES[expression.dtype]), 0
    for count, sources in expression.settings["runs"]:
        rows = [operands[operand][start : start + count] for operand, start in sources]
        if rows:
            result[end : end + count] = rows[0] if len(rows) == 1 else np.mean(rows, 0, np.float64)
        end += count
    if end < len(result):
        result[end:] = result[:end].mean(0, np.float64)
    return result


ALIGN_ROWS = Operation("align_rows", _align_rows)


class MergedVocabulary:
    """The merged tokenizer, and where each parent's row for each of its tokens comes from.

    Attributes:
        source: The model whose tokenizer this is, or extends.
        row_count: The result's `vocab_size`.
    """

    def __init__(
        self, config: TokenizerConfig, template: Parent, parents: Sequence[Parent], registry: ParentRegistry
    ) -> None:
        self._template, self._registry, self._token_configs = template, registry, config.tokens or {}
        self.source = template if config.source in ("union", "base") else registry.open_parent(config.source)
        named = [self._open_token_source(token_config) for token_config in self._token_configs.values()]
        parents = list(dict.fromkeys([template, *parents, *filter(None, named)]))
        self.tokenizer = build_tokenizer(self.source, parents, config.source == "union", list(self._token_configs))
        token_ids = self.tokenizer.token_ids
        if self.source in parents and (row_count := self.source.vocabulary_size):
            # A tokenizer may end in tokens that its own model has no rows for, as Gemma 3's does.
            unused = {
                token for token, index in self.tokenizer.parent_token_ids[self.source].items() if index >= row_count
            }
            token_ids = {t: i for t, i in token_ids.items() if t not in unused or self._is_used(t, parents)}
        tokens_by_id = {token_id: token for token, token_id in token_ids.items()}
        self._tokens = [tokens_by_id.get(token_id) for token_id in range(max(tokens_by_id) + 1)]
        multiple = config.pad_to_multiple_of or 1
        self.row_count = -(-len(self._tokens) // multiple) * multiple

    def _is_used(self, token: str, parents: Sequence[Parent]) -> bool:
        token_ids = self.tokenizer.parent_token_ids
        return token in self._token_configs or any(
            token in token_ids[parent] and token_ids[parent][token] < (parent.vocabulary_size or 0)
            for parent in parents
        )

    def _open_token_source(self, config: TokenConfig) -> Parent | None:
        if config.source is None or isinstance(config.source, ZeroEmbedding):
            return None
        return self._registry.open_parent(config.source if isinstance(config.source, str) else config.source.model)

    def align_tensor(self, name: str, inputs: Sequence[Parent], base: Parent | None) -> list[Expression]:
        """The tensor `name` of each of `inputs`, with a row for each token of the result."""
        tensors = {
            parent: renamed[name]
            for parent in self.tokenizer.parent_token_ids
            if name in (renamed := parent.rename_for(self._template))
        }
        table: list[list[RowSources]] = []
        for token in self._tokens:
            ids = {parent: self.tokenizer.parent_token_ids[parent].get(token or "", -1) for parent in inputs}
            rows = {parent: row for parent, row in ids.items() if 0 <= row < tensors[parent].shape[0]}
            default: RowSources = [(base, rows[base])] if base and base in rows else list(rows.items())
            if token is not None and (config := self._token_configs.get(token)):
                default = default if config.source is None else self._find_configured_row(token, config, tensors)
                rows = {} if config.force else rows
            table.append([[(parent, rows[parent])] if parent in rows else default for parent in inputs])
        return [
            self._build_expression(name, parent, [row[index] for row in table], tensors)
            for index, parent in enumerate(inputs)
        ]

    def _find_configured_row(self, token: str, config: TokenConfig, tensors: Mapping[Parent, Expression]) -> RowSources:
        if (parent := self._open_token_source(config)) is None:
            return []
        source_token, row = getattr(config.source, "token", None) or token, getattr(config.source, "token_id", None)
        label = repr(source_token) if row is None else f"with the id {row}"
        row = self.tokenizer.parent_token_ids[parent].get(source_token) if row is None else row
        if row is None or parent not in tensors or row >= tensors[parent].shape[0]:
            raise UsageError(f"`tokens` takes {token!r} from {parent.name}, which has no row for a token {label}")
        return [(parent, row)]

    def _build_expression(
        self, name: str, parent: Parent, sources: Sequence[RowSources], tensors: Mapping[Parent, Expression]
    ) -> Expression:
        own, operand_indices = tensors[parent], {parent: 0}
        runs: list[list[Any]] = []
        for row_sources in sources:
            starts = [[operand_indices.setdefault(source, len(operand_indices)), row] for source, row in row_sources]
            if runs and starts == [[operand, start + runs[-1][0]] for operand, start in runs[-1][1]]:
                runs[-1][0] += 1
            else:
                runs.append([1, starts])
        if runs == [[self.row_count, [[0, 0]]]] and own.shape[0] == self.row_count:
            return own
        for source in operand_indices:
            if tensors[source].shape[1:] != own.shape[1:]:
                raise UsageError(f"{name} is {own} in {parent.name}, and {tensors[source]} in {source.name}")
        operands = tuple(tensors[source] for source in operand_indices)
        dtype = promote_dtypes(operand.dtype for operand in operands)
        return Computed(dtype, (self.row_count, *own.shape[1:]), ALIGN_ROWS, {"runs": runs}, operands)

    def translate_special_ids(self, settings: Json) -> None:
        """Make the template's special token ids in `settings` name the same tokens in the merged tokenizer.

        A setting whose tokens are all gone takes the value of `source`.
        """
        tokens = {token_id: token for token, token_id in self.tokenizer.parent_token_ids[self._template].items()}

        for key in settings.keys() & _SPECIAL_ID_KEYS:
            names = [tokens.get(token_id) for token_id in to_list(settings[key])]
            if None in names:
                continue
            if ids := [self.tokenizer.token_ids[name] for name in names if name in self.tokenizer.token_ids]:
                settings[key] = ids if isinstance(settings[key], list) else ids[0]
            else:
                settings[key] = get_setting(self.source.config, [key])
