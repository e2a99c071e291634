"""A model as a recipe sees it: a config, and an expression for each stored name. Steps change drafts, never files."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

import ledger
from ledger import UsageError
from surgery.architectures.config import HEAD_COUNT_KEYS, get_depth, get_setting, is_quantized
from surgery.architectures.neuron_layouts import FLOAT_DTYPES
from surgery.architectures.tensor_names import (
    HEAD_NAMES,
    get_vocabulary_role,
    is_head_tensor,
    is_in_component,
    is_legacy_buffer,
    is_multimodal_tensor,
    parse_layer_tensor_name,
)
from surgery.data.vocabulary import require_same_vocabulary
from surgery.errors import Unsupported
from surgery.transplant.casts import match_dtype
from surgery.transplant.expressions import Expression, Stored
from surgery.transplant.selectors import Patterns, match_names, to_list

Tensors = dict[str, Expression]

_STACK_MEMBER = re.compile(r"(.*?)\.(\d+)\.")
_MTP_DEPTH_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


def _is_mtp_tensor(name: str) -> bool:
    return any(part == "mtp" or part.startswith("mtp_") for part in name.split(".")[:3])


class Draft:
    """A donor's model, as the steps so far have changed it.

    Attributes:
        config: The contents of `config.json`.
        tensors: The expression for each stored name, without `tied_head`.
        tied_embedding: The name of the one tensor that is both the embedding and the output head, if there is one.
        tied_head: The head's name, if it is tied and yet stored. It follows `tied_embedding`, and no step sees it.
    """

    def __init__(self, donor: ledger.Donor) -> None:
        self.donor, self.name = donor, donor.name
        self.config = self.read_stored_config()
        self.tensors: Tensors = {
            name: Stored(spec.dtype, spec.shape, donor, name) for name, spec in donor.tensor_specs.items()
        }
        self.tied_embedding: str | None = None
        self.tied_head: str | None = None
        self._donors_with_same_vocabulary = {donor}
        self._renamed_tensors: dict[Draft, Tensors] = {}
        self._detect_tied_weights()

    def read_stored_config(self) -> dict[str, Any]:
        try:
            config = json.loads(self.donor.read_file("config.json")) if "config.json" in self.donor.files else {}
        except (ValueError, RecursionError) as error:
            raise UsageError(f"config.json of {self.name} isn't valid JSON: {error}") from None
        if not isinstance(config, dict):
            raise UsageError(f"config.json of {self.name} isn't a JSON object")
        return config

    def _detect_tied_weights(self) -> None:
        roles = {name: role for name in self.tensors if (role := get_vocabulary_role(name))}
        roles = {name: role for name, role in roles.items() if not self.is_auxiliary(name)}
        embeddings, heads = ([name for name in roles if roles[name] == role] for role in ("embedding", "head"))
        if self.config.get("tie_word_embeddings") is False or len(embeddings) > 1 or len(heads) > 1:
            return
        names = embeddings + heads
        # Where both are stored, the loader ties them only if they are equal.
        if len(names) < 2 or len({source.tensor.value for source in self.donor.sources(names).values()}) == 1:
            self.tied_embedding, self.tied_head, *_ = [*names, None, None]
            self.tensors.pop(self.tied_head or "", None)

    def export_tensors(self) -> Tensors:
        """Every tensor to store, with `tied_head`."""
        if self.tied_embedding and self.tied_head:
            return self.tensors | {self.tied_head: self.tensors[self.tied_embedding]}
        return dict(self.tensors)

    @property
    def vocabulary_size(self) -> int | None:
        size = get_setting(self.config, ["vocab_size"])
        return size if isinstance(size, int) else None

    def require_unquantized(self) -> None:
        if is_quantized(self.config):
            raise Unsupported(f"{self.name} is quantised, so its tensors can only be copied")

    # Layers

    @cached_property
    def stack_path(self) -> str:
        """The prefix of all layers' tensor names, such as `model.layers`."""
        layers_by_path = defaultdict(list)
        for parsed in filter(None, map(parse_layer_tensor_name, self.tensors)):
            if not _is_mtp_tensor(parsed.stack_path):
                layers_by_path[parsed.stack_path].append(parsed.layer)
        depth = get_depth(self.config) or 0
        # A layer for multi-token prediction may follow the last one.
        paths = [path for path, layers in layers_by_path.items() if 0 < depth <= len(set(layers)) == max(layers) + 1]
        if len(paths) > 1:  # Gemma 3n also has lists of single matrices, and a wrapper may have another tower.
            paths = [path for path in paths if len(layers_by_path[path]) > len(set(layers_by_path[path]))]
            paths = [path for path in paths if "language_model" in path] or paths
        if len(paths) != 1:
            raise UsageError(f"{self.name} has no single stack of as many layers as its config.json gives ({depth})")
        return paths[0]

    @property
    def depth(self) -> int:
        return len(self.list_layers())

    def list_layers(self, *, with_auxiliary: bool = False) -> list[Tensors]:
        """Each layer's tensors, by their names within it. `with_auxiliary` adds the layers that no loader builds."""
        stack_path = self.stack_path
        layers: dict[int, Tensors] = defaultdict(dict)
        for name, expression in self.tensors.items():
            if (parsed := parse_layer_tensor_name(name)) and parsed.stack_path == stack_path:
                layers[parsed.layer][parsed.suffix] = expression
        return [layers[index] for index in range(len(layers))][: None if with_auxiliary else get_depth(self.config)]

    def get_layer_prefix(self, layer: int) -> str:
        return f"{self.stack_path}.{layer}."

    def compute_layer_positions(self) -> dict[str, float]:
        """Each tensor's position in its own stack of layers, from 0 to 1. It is 0 for a tensor outside any stack."""
        matches = {name: match for name in self.tensors if (match := _STACK_MEMBER.match(name))}
        last_layers: dict[str, int] = defaultdict(int)
        for name, match in matches.items():
            if not self.is_auxiliary(name):
                last_layers[match[1]] = max(last_layers[match[1]], int(match[2]))
        positions = dict.fromkeys(self.tensors, 0.0)
        for name, match in matches.items():
            positions[name] = min(int(match[2]) / last_layers[match[1]], 1) if last_layers[match[1]] else 1
        return positions

    def is_auxiliary(self, name: str) -> bool:
        """Whether transformers drops the tensor when it loads the model: a legacy buffer, or multi-token prediction."""
        if is_legacy_buffer(name) or _is_mtp_tensor(name):
            return True
        parsed = parse_layer_tensor_name(name) if get_setting(self.config, _MTP_DEPTH_KEYS) else None
        return parsed is not None and parsed.layer >= (get_depth(self.config) or 0)

    def is_unused(self, name: str) -> bool:
        """Whether the text model doesn't read the tensor, so that a donor needn't have a counterpart."""
        return self.is_auxiliary(name) or is_multimodal_tensor(name)

    # Names

    def select_tensors(self, patterns: Patterns) -> Tensors:
        """The tensors that match. Raises `UsageError` for a pattern that matches none."""
        for pattern in to_list(patterns):
            self.require_match(pattern, self.tensors)
        return {name: self.tensors[name] for name in match_names(patterns, self.tensors)}

    def select_weights(self, patterns: Patterns) -> Tensors:
        """The floating-point weights among `select_tensors`, of which there must be some."""
        self.require_unquantized()
        weights = {
            name: expression
            for name, expression in self.select_tensors(patterns).items()
            if expression.dtype in FLOAT_DTYPES and not is_legacy_buffer(name)
        }
        if not weights:
            raise UsageError(f"{patterns} matches no weights in {', '.join(FLOAT_DTYPES)}")
        return weights

    def require_match(self, pattern: str, names: Collection[str]) -> None:
        if match_names(pattern, names):
            return
        if self.tied_embedding and match_names(pattern, HEAD_NAMES):
            raise UsageError(
                f"the output head of {self.name} is tied to {self.tied_embedding}: name that to change both"
            )
        raise UsageError(f"no tensor of {self.name} matches {pattern}: its names look like {max(names, key=len)}")

    def rename_for(self, target: "Draft") -> Mapping[str, Expression]:
        """The tensors under the names that `target` uses, which may add or lack a prefix such as `transformer.`."""
        if target is self:
            return self.tensors
        if target not in self._renamed_tensors:
            self._renamed_tensors[target] = self._rename_tensors(target)
        return self._renamed_tensors[target]

    def _rename_tensors(self, target: "Draft") -> Tensors:
        tensors = self.tensors
        names, target_names = ([name for name in draft.tensors if not is_head_tensor(name)] for draft in (self, target))
        if names and target_names and not set(names) & set(target_names):
            prefix = target_names[0].partition(".")[0]
            for rename in (lambda name: f"{prefix}.{name}", lambda name: name.partition(".")[2]):
                if any(rename(name) in target.tensors for name in names):
                    tensors = {name if is_head_tensor(name) else rename(name): tensors[name] for name in tensors}
                    break
        tied_names = [name for name in target.tensors if get_vocabulary_role(name) in ("embedding", "head")]
        if self.tied_embedding and tied_names:
            tied = self.tensors[self.tied_embedding]
            untied = {name: expression for name, expression in tensors.items() if expression is not tied}
            return untied | dict.fromkeys(tied_names, tied)
        return tensors

    # Compatibility with a donor

    def find_counterparts(self, source: "Draft", patterns: Patterns) -> Tensors:
        """The tensor of `source` for each of this draft's that matches, except unused ones that don't pair up."""
        available, selected = source.rename_for(self), self.select_tensors(patterns)
        has_own_head = not source.tied_embedding and "head" in map(get_vocabulary_role, source.tensors)
        if self.tied_embedding in selected and has_own_head:
            raise UsageError(
                f"{self.name} ties its output head to its embedding, and {source.name} has one of each. "
                f'A `copy` of either with `to = "{self.tied_embedding}"` makes it both'
            )
        matched = {name: available[name] for name in match_names(patterns, available)}
        unpaired = {name for name in selected.keys() - matched.keys() if self.is_unused(name)}
        unpaired |= {name for name in matched.keys() - selected.keys() if source.is_unused(name)}
        if selected.keys() <= unpaired:  # The step asks for nothing else.
            unpaired = set()
        selected, matched = ({n: e for n, e in side.items() if n not in unpaired} for side in (selected, matched))
        return pair_tensors(selected, matched, source)

    def adapt_tensor(
        self, name: str, expression: Expression, source: "Draft", replaced: Expression, allow_cast: bool
    ) -> Expression:
        """`expression`, from `source`, as a substitute for `replaced`. Raises `UsageError` if it is incompatible."""
        self.require_compatible(name, expression, source, replaced)
        if source.donor not in self._donors_with_same_vocabulary and self.is_indexed_by_token(name, replaced):
            require_same_vocabulary(self.donor, source.donor)
            self._donors_with_same_vocabulary.add(source.donor)
        return match_dtype(name, expression, replaced.dtype, allow_cast)

    def require_compatible(self, name: str, expression: Expression, source: "Draft", replaced: Expression) -> None:
        if expression.shape != replaced.shape:
            raise UsageError(f"{name} is {replaced} in {self.name}, and {expression} in {source.name}")
        heads, source_heads = (get_setting(draft.config, HEAD_COUNT_KEYS) for draft in (self, source))
        parsed = parse_layer_tensor_name(name)
        if heads and source_heads not in (None, heads) and parsed and is_in_component("attention", parsed.suffix):
            raise UsageError(f"{name} is split among {heads} heads here, and among {source_heads} in {source.name}")

    def is_indexed_by_token(self, name: str, expression: Expression) -> bool:
        """The shape decides where the name has no known role, as with RWKV's `head.weight`."""
        has_row_per_token = expression.shape[:1] == (self.vocabulary_size,)
        return bool(get_vocabulary_role(name)) or (has_row_per_token and not parse_layer_tensor_name(name))


def pair_tensors(targets: Tensors, available: Tensors, source: Draft, prefix: str = "") -> Tensors:
    """`available`, provided that it has the same names as `targets`. Legacy buffers are kept only if they fit."""
    for name in (name for name in (*targets, *available) if not is_legacy_buffer(prefix + name)):
        if name not in available:
            raise UsageError(f"{source.name} has no tensor for {prefix}{name}")
        if name not in targets:
            raise UsageError(f"{source.name} has {prefix}{name}, and this model has no such tensor")
    return {
        name: expression
        for name, expression in available.items()
        if name in targets and (not is_legacy_buffer(prefix + name) or str(targets[name]) == str(expression))
    }
