"""The tensors and the config of a merge's result."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ledger import DTYPES, UsageError
from surgery.architectures.config import get_text_config, set_dtype
from surgery.architectures.neuron_layouts import FLOAT_DTYPES
from surgery.architectures.tensor_names import get_vocabulary_role, is_head_tensor, is_legacy_buffer
from surgery.merging.config import (
    InputModel,
    MergeConfig,
    ModelReference,
    OutputSlice,
    Settings,
    SliceSource,
    TokenizerConfig,
)
from surgery.merging.methods.registry import get_method
from surgery.merging.parameters import Scope, require_matching_filters
from surgery.transplant.casts import cast_expression, parse_dtype
from surgery.transplant.draft import Draft
from surgery.transplant.expressions import Expression
from surgery.transplant.layer_tables import find_source_table, iter_layer_tables
from surgery.transplant.merges.parents import Parent, ParentRegistry
from surgery.transplant.merges.tokenizers import create_row_count_error, require_aligned_vocabularies
from surgery.transplant.merges.vocabulary import MergedVocabulary
from surgery.transplant.steps.merging import MergeInput, TensorMerger
from surgery.transplant.steps.stacking import require_layer_count, restack_layers

# Tensors outside the layers that come after them. `slices` takes these from its last slice, and others from its first.
_AFTER_LAYERS = re.compile(
    r"(?!.*(?:emb|vision|visual|audio|multi_modal|per_layer)).*(?:norm|ln_f|ln_out|head|_out|score)"
)


class _Source(NamedTuple):
    parent: Parent
    scope: Scope
    layers: range


class _Slice(NamedTuple):
    sources: list[_Source]
    """The base is first, if `merger` has one."""
    base: Parent | None
    merger: TensorMerger


class MergeCompiler:
    """Checks a config against its models, and builds the result as a draft.

    Attributes:
        template: The model that gives the result its names, config and files: the base, or else the first.
        parents: The models whose tensors are merged.
        vocabulary: The merged tokenizer, if the config asks for one.
    """

    def __init__(self, config: MergeConfig, registry: ParentRegistry, seed: int) -> None:
        self._config, self._registry, self._seed = config, registry, seed
        self.method = get_method(config.merge_method)
        self._dtype, self._out_dtype = (
            parse_dtype(name) if name else None for name in (config.dtype, config.out_dtype)
        )
        self._scope = self.method.parse_scope(config.parameters)
        if config.slices:
            self._slices = [self._open_slice(index, output_slice) for index, output_slice in enumerate(config.slices)]
        else:
            self._slices = [self._open_sources(config.models or [], config.base_model, None, add_base=True)]
        self.parents = list(dict.fromkeys(source.parent for item in self._slices for source in item.sources))
        self.template = registry.open_parent(config.base_model) if config.base_model else self.parents[0]
        tokenizer = TokenizerConfig(config.tokenizer_source) if config.tokenizer_source else config.tokenizer
        self._untie_template()
        self.vocabulary = MergedVocabulary(tokenizer, self.template, self.parents, registry) if tokenizer else None
        if self.vocabulary is None:
            outer_sources = (*self._slices[0].sources, *self._slices[-1].sources)
            require_aligned_vocabularies(self.template, list(dict.fromkeys(source.parent for source in outer_sources)))

    def _open_slice(self, index: int, config: OutputSlice) -> _Slice:
        try:
            result = self._open_sources(config.sources, config.base_model or self._config.base_model, config.parameters)
            for parent, _, layers in result.sources:
                if not layers.start < layers.stop <= parent.depth:
                    raise UsageError(
                        f"`layer_range` is [{layers.start}, {layers.stop}], and {parent.name} has {parent.depth} "
                        f"layers: all of them are [0, {parent.depth}]"
                    )
            if len(lengths := {len(source.layers) for source in result.sources}) > 1:
                raise UsageError(f"each `layer_range` must have the same length, and these have {sorted(lengths)}")
        except UsageError as error:
            raise type(error)(f"slices[{index}]: {error}") from None
        return result

    def _open_sources(
        self,
        models: Sequence[InputModel | SliceSource],
        base_model: ModelReference | None,
        parameters: Settings,
        add_base: bool = False,
    ) -> _Slice:
        # Every key is checked before a model is downloaded.
        scopes = [self.method.parse_scope(model.parameters, of_model=True) for model in models]
        shared_scopes = [self.method.parse_scope(parameters), self._scope]
        sources = [
            _Source(self._registry.open_parent(model.model), scope, range(*getattr(model, "layer_range", [0])))
            for model, scope in zip(models, scopes, strict=True)
        ]
        parents, base = [source.parent for source in sources], base_model and self._registry.open_parent(base_model)
        if repeated := [parent for parent in parents if parents.count(parent) > 1]:
            raise UsageError(f"{repeated[0].name} is listed twice")
        has_base = bool(base) and self.method.base != "ignored"
        if base and base not in parents:
            if add_base:
                sources.append(_Source(base, {}, range(0)))
            elif has_base:
                raise UsageError(f"the `base_model` {base.name} isn't among the `sources`")
        self.method.require_inputs(len(sources) - has_base, has_base)
        sources.sort(key=lambda source: has_base and source.parent is not base)
        merger = TensorMerger(self.method, shared_scopes, has_base, self._seed, self._dtype, self._out_dtype)
        return _Slice(sources, base or None, merger)

    def _untie_template(self) -> None:
        """If a parent of the output head has one of its own, so must the result."""
        template = self.template
        untied = [source.parent for source in self._slices[-1].sources if not source.parent.tied_embedding]
        heads = [name for parent in untied for name in parent.tensors if get_vocabulary_role(name) == "head"]
        if template.tied_embedding and heads:
            template.tensors[template.tied_head or heads[0]] = template.tensors[template.tied_embedding]
            template.tied_embedding = template.tied_head = None
            for section in (template.config, get_text_config(template.config)):
                section["tie_word_embeddings"] = False

    def compile_result(self) -> Parent:
        result = self.template.copy()
        if self._config.slices:
            self._merge_slices(result)
        else:
            self._merge_tensors(result, self._slices[0], list(result.tensors), result.compute_layer_positions())
            self._require_no_extra_tensors(self._slices[0].sources)
        scopes = [scope for item in self._slices for scope in (*item.merger.scopes, *(s.scope for s in item.sources))]
        require_matching_filters(scopes, {name for draft in (result, *self.parents) for name in draft.tensors})
        dtypes = _list_weight_dtypes(result)
        if len(dtypes) == 1 and (self._dtype or self._out_dtype or dtypes != _list_weight_dtypes(self.template)):
            set_dtype(result.config, str(DTYPES[dtypes.pop()][1]))
        if self.vocabulary:
            text_config, old_size = get_text_config(result.config), result.vocabulary_size
            for section in [result.config] + [text_config] * (text_config is not result.config):
                keys = [key for key in section if key.startswith("vocab_size") and section[key] == old_size]
                section.update(dict.fromkeys(keys, self.vocabulary.row_count))
                self.vocabulary.translate_special_ids(section)
        return result

    def _merge_slices(self, result: Parent) -> None:
        require_layer_count(sum(len(item.sources[0].layers) for item in self._slices))
        prefix = f"{result.stack_path}."
        outer_names = [name for name in result.tensors if not name.startswith(prefix)]
        # Each layer takes its settings from its slice's first source, which is the base if there is one.
        layer_sources: list[tuple[Draft, int]] = [
            (result if item.sources[0].parent is self.template else item.sources[0].parent, layer)
            for item in self._slices
            for layer in item.sources[0].layers
        ]
        restack_layers(result, layer_sources, allow_cast=True)
        layers = {parent: parent.list_layers() for parent in self.parents}
        output_layers = iter(enumerate(result.list_layers()))
        for item in self._slices:
            count = len(item.sources[0].layers)
            for offset, (index, tensors) in zip(range(count), output_layers, strict=False):
                prefixes = [source.parent.get_layer_prefix(source.layers[offset]) for source in item.sources]
                inputs = [layers[source.parent][source.layers[offset]] for source in item.sources]
                for suffix in dict.fromkeys(suffix for layer in (tensors, *inputs) for suffix in layer):
                    name, position = result.get_layer_prefix(index) + suffix, offset / (count - 1) if count > 1 else 1
                    if name in result.tensors or not is_legacy_buffer(name):
                        names, expressions = [p + suffix for p in prefixes], [layer.get(suffix) for layer in inputs]
                        self._merge_tensor(result, item, name, position, names, expressions)
        for index, tensors in list(enumerate(result.list_layers(with_auxiliary=True)))[len(layer_sources) :]:
            for name in (result.get_layer_prefix(index) + suffix for suffix in tensors):
                self._keep_auxiliary(result, name)
        merged_tables = self._merge_layer_tables(result)
        outer_names = [name for name in outer_names if name not in merged_tables]
        last = [name for name in outer_names if is_head_tensor(name) or _AFTER_LAYERS.match(name)]
        first, positions = [name for name in outer_names if name not in last], result.compute_layer_positions()
        self._merge_tensors(result, self._slices[0], first, positions)
        self._merge_tensors(result, self._slices[-1], last, positions)
        self._require_no_extra_tensors([*self._slices[0].sources, *self._slices[-1].sources], prefix)

    def _merge_layer_tables(self, result: Parent) -> list[str]:
        """Merge the tensors that have a block for each layer, a slice at a time. Returns their names."""
        tables, (first_slice, *others) = list(iter_layer_tables(result)), self._slices
        if not others and all(list(s.layers) == list(range(s.parent.depth)) for s in first_slice.sources):
            return []  # Every layer keeps its index, so the tensors are merged whole.
        for table in tables:
            if self.vocabulary:
                raise UsageError(f"{table.name} can't follow both `slices` and a new tokenizer: merge in two steps")
            merged_blocks = []
            for item in self._slices:
                inputs: list[Expression | None] = []
                for source in item.sources:
                    blocks = find_source_table(result, table, source.parent).blocks
                    inputs.append(table.join_blocks([blocks[layer] for layer in source.layers]))
                del result.tensors[table.name]
                self._merge_tensor(result, item, table.name, 0, [table.name] * len(inputs), inputs)
                merged_blocks += table.split_blocks(result.tensors[table.name])
            if len({block[0][0].dtype for block in merged_blocks}) > 1:
                raise UsageError(f"the slices give {table.name} different dtypes: set `dtype`")
            result.tensors[table.name] = table.join_blocks(merged_blocks)
        return [table.name for table in tables]

    def _merge_tensors(self, result: Parent, item: _Slice, names: list[str], positions: dict[str, float]) -> None:
        """Merge tensors that have the same names in the parents as in the result."""
        parents = [source.parent for source in item.sources]
        for name in names:
            expressions = [parent.rename_for(self.template).get(name) for parent in parents]
            if None not in expressions and self.template.is_indexed_by_token(name, result.tensors[name]):
                if self.vocabulary:
                    expressions = [*self.vocabulary.align_tensor(name, parents, item.base)]
                    result.tensors[name] = expressions[0] or result.tensors[name]
                row_counts = {p.name: e.shape[0] for p, e in zip(parents, expressions, strict=True) if e}
                if {*row_counts.values()} != {result.tensors[name].shape[0]}:
                    raise create_row_count_error(name, {result.name: result.tensors[name].shape[0]} | row_counts)
            self._merge_tensor(result, item, name, positions[name], [name] * len(parents), expressions)

    def _merge_tensor(
        self,
        result: Parent,
        item: _Slice,
        name: str,
        position: float,
        input_names: list[str],
        expressions: list[Expression | None],
    ) -> None:
        inputs = [
            MergeInput(expression, input_name, source.scope)
            for source, input_name, expression in zip(item.sources, input_names, expressions, strict=True)
            if expression
        ]
        if is_legacy_buffer(name) or (len(inputs) < len(expressions) and result.is_auxiliary(name)):
            self._keep_auxiliary(result, name)
            return
        for source, input_name, expression in zip(item.sources, input_names, expressions, strict=True):
            if expression is None:
                raise UsageError(f"{source.parent.name} has no tensor {input_name}, which another model has")
            result.require_compatible(name, expression, source.parent, result.tensors.get(name, expression))
        if all(merge_input.expression.dtype in FLOAT_DTYPES for merge_input in inputs):
            result.tensors[name] = item.merger.merge_tensor(name, position, inputs)
        else:
            result.tensors[name] = _select_common_value(name, [merge_input.expression for merge_input in inputs])
        if len(inputs) > 1 or not result.tensors[name].is_certifiable:
            for source in item.sources:
                source.parent.require_unquantized()

    def _keep_auxiliary(self, result: Parent, name: str) -> None:
        dtype, expression = self._out_dtype or self._dtype, result.tensors[name]
        if dtype and not is_legacy_buffer(name) and expression.dtype in FLOAT_DTYPES:
            result.tensors[name] = cast_expression(expression, dtype)

    def _require_no_extra_tensors(self, sources: Sequence[_Source], ignored_prefix: str | None = None) -> None:
        for parent, *_ in sources:
            for name in parent.rename_for(self.template).keys() - self.template.tensors.keys():
                if not parent.is_auxiliary(name) and not (ignored_prefix and name.startswith(ignored_prefix)):
                    raise UsageError(f"{parent.name} has {name}, and {self.template.name} has no such tensor")


def _list_weight_dtypes(draft: Draft) -> set[str]:
    return {tensor.dtype for name, tensor in draft.tensors.items() if not is_legacy_buffer(name)} & {*FLOAT_DTYPES}


def _select_common_value(name: str, expressions: Sequence[Expression]) -> Expression:
    """A tensor that can't be averaged, such as integers or float8, must be the same in every input."""
    values = {tuple(leaf.source.tensor.value for leaf in expression.iter_leaves()) for expression in expressions}
    if len(values) > 1:
        dtypes = " and ".join(dict.fromkeys(expression.dtype for expression in expressions))
        raise UsageError(f"{name} differs between the models, and is {dtypes}, which can't be merged")
    return expressions[0]
