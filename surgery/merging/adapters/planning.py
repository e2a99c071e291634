"""Matches an adapter's tensors to a model's stored tensors, and checks that every one of them fits."""

__lazy_modules__ = ["surgery.merging.adapters.model_layout"]

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real

from msgspec.structs import replace

from ledger import LOW_RANK_DTYPES, Donor, FormatError, Json, Refused, UsageError, format_count
from surgery.architectures.config import is_quantized
from surgery.architectures.tensor_names import get_vocabulary_role
from surgery.errors import Unsupported, reject_peft_adapter
from surgery.merging.adapters.companions import MODEL_CONFIG_NAME, plan_files
from surgery.merging.adapters.config import CONFIG_NAME, AdapterConfig, parse_config, parse_json_object
from surgery.merging.adapters.layout import Layout, Parameter, has_conv1d_modules, infer_layout
from surgery.merging.adapters.model_layout import build_layout, iter_meta_models
from surgery.merging.adapters.reading import AdapterKeys, LoraModule, parse_keys
from surgery.merging.adapters.updates import Addend, Product, Rows, TensorUpdate

_FLOAT_DTYPES = ("F64", *LOW_RANK_DTYPES)


@dataclass(frozen=True)
class AdapterPlan:
    updates: dict[str, TensorUpdate]
    """By the stored name of the result."""
    files: dict[str, bytes | None]
    """The new contents of files that hold no tensors. None removes a file."""
    notes: list[str]


def plan_updates(model: Donor, adapter: Donor, scale: float = 1.0, *, untie: bool = False) -> AdapterPlan:
    """Plan a merge from headers and configs. Only tensors that the adapter holds whole are hashed.

    Args:
        model: The base model.
        adapter: The result of `open_adapter`.
        scale: The multiplier of the adapter's change.
        untie: Keep an update of a tied embedding or output head out of the other.

    Returns:
        The updates of tensors and files.

    Raises:
        UsageError: `scale` isn't finite, the adapter is malformed, or it needs something that isn't implemented.
        Refused: A tensor of the adapter has no parameter of its name and shape in the model.
    """
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise UsageError(f"scale must be a finite number, got {scale!r}")
    reject_peft_adapter(model.name, model.files)
    config, keys = parse_config(adapter.read_file(CONFIG_NAME)), parse_keys(adapter.tensor_specs)
    config_json = model.read_file(MODEL_CONFIG_NAME) if MODEL_CONFIG_NAME in model.files else b"{}"
    model_config = parse_json_object(config_json, MODEL_CONFIG_NAME)
    if is_quantized(model_config):
        raise Unsupported(f"{model.name} is quantised: merge the adapter into its float32, float16 or bfloat16 base")

    layout, targets = _select_layout(model, config_json, model_config, config, keys, untie)
    planner = _Planner(model, adapter, config, layout, float(scale))
    for name, saved_keys in keys.saved.items():
        planner.add_saved_tensor(name, saved_keys)
    for path, key in keys.tokens.items():
        planner.add_token_rows(path, key)
    for name in layout.parameters:  # In the model's order, in which PEFT merges into a tied tensor.
        if name in targets:
            planner.add_lora_module(name, targets[name])
    is_untied = planner.resolve_tie(untie)
    updates = {name: update for name, update in planner.updates.items() if update.inputs or update.base != name}
    files = plan_files(model, adapter, model_config, updates, is_untied, planner.notes)
    return AdapterPlan(updates, files, planner.notes)


def _select_layout(
    model: Donor, config_json: bytes, model_config: Json, config: AdapterConfig, keys: AdapterKeys, untie: bool
) -> tuple[Layout, dict[str, LoraModule]]:
    """The first layout that has a parameter for each of the adapter's tensors, and each parameter's LoRA module."""
    shapes = {name: spec.shape for name, spec in model.tensor_specs.items()}

    def iter_layouts() -> Iterator[Layout]:
        # Stored names show neither the order of a module's parameters nor an unknown family's Conv1D modules.
        if not config.target_parameters and (not config.fan_in_fan_out or has_conv1d_modules(model_config)):
            layout = infer_layout(model_config, shapes, keys.list_parameter_names())
            if layout and not _needs_head_name(layout, config, keys, untie):
                yield layout
        for meta_model in iter_meta_models(config_json):
            yield build_layout(meta_model, shapes)

    fewest_unmatched = None
    for layout in iter_layouts():
        targets, unmatched = _match_keys(layout, config, keys)
        if not unmatched:
            return layout, targets
        fewest_unmatched = min(fewest_unmatched or unmatched, unmatched, key=len)
    if fewest_unmatched is None:
        raise Refused(
            f"the adapter's tensors, such as {min(keys.list_parameter_names().values())}, can't all be matched to the "
            f"stored names of {model.name}, and transformers can't build the model from its {MODEL_CONFIG_NAME}"
        )
    raise Refused(
        f"{model.name} has no parameter for {format_count(len(fewest_unmatched), 'tensor')} of the adapter, such as "
        f"{', '.join(sorted(fewest_unmatched)[:3])}. Check that this is the adapter's base model"
    )


def _needs_head_name(layout: Layout, config: AdapterConfig, keys: AdapterKeys, untie: bool) -> bool:
    """Whether the merge may store a head whose name neither the checkpoint nor the adapter gives."""
    tie = layout.tie
    if tie is None or layout.parameters[tie.head].placements or tie.head in keys.list_parameter_names():
        return False
    return untie or config.is_saved_module(tie.embedding.removesuffix(".weight"))


def _match_keys(layout: Layout, config: AdapterConfig, keys: AdapterKeys) -> tuple[dict[str, LoraModule], list[str]]:
    """Each parameter's LoRA module, and the adapter's tensors that have no parameter."""
    targeted: dict[str, list[str]] = defaultdict(list)
    for name in filter(config.is_target_parameter, layout.parameters if config.target_parameters else ()):
        targeted[name.rpartition(".")[0]].insert(0, name)  # The wrapper of the last parameter is outermost.
    targets: dict[str, LoraModule] = {}
    unmatched: list[str] = []
    for module in keys.modules:
        names = targeted.get(module.path, [f"{module.path}.weight"])
        if module.depth < len(names) and names[module.depth] in layout.parameters:
            targets[names[module.depth]] = module
        else:
            unmatched += module.keys.values()
    unmatched += [key for path, key in keys.tokens.items() if f"{path}.weight" not in layout.parameters]
    unmatched += [key for name, names in keys.saved.items() if name not in layout.parameters for key in names]
    return targets, unmatched


class _Planner:
    def __init__(self, model: Donor, adapter: Donor, config: AdapterConfig, layout: Layout, scale: float) -> None:
        self._model, self._adapter, self._config, self._layout, self._scale = model, adapter, config, layout, scale
        self.updates: dict[str, TensorUpdate] = {}
        self.notes: list[str] = []
        self._copied_modules: set[str] = set()
        """The tied parameters that `modules_to_save` replaces with a copy."""

    def add_saved_tensor(self, name: str, keys: list[str]) -> None:
        if copies := [key for key in keys if ".original_module." not in key]:
            key = copies[0]
            if self._config.is_saved_module(name.rpartition(".")[0]):
                self._copied_modules.add(name)
        else:
            key = keys[0]
        stored_name = self._get_stored_name(name, key)
        base_name = self._get_base_name(stored_name)
        saved, stored = self._adapter.tensor_specs[key], self._model.tensor_specs[base_name]
        if saved[1:] == stored[1:] and self._get_digest(key) == self._model.source(base_name).tensor.sha256:
            return
        is_resizable = get_vocabulary_role(base_name) and len(saved.shape) == len(stored.shape)
        self._require_shape(key, (*saved.shape[:1], *stored.shape[1:]) if is_resizable else stored.shape, name)
        self.updates[stored_name] = replace(self._get_update(stored_name), replacement=key, shape=saved.shape)

    def add_token_rows(self, path: str, key: str) -> None:
        stored_name = self._get_stored_name(f"{path}.weight", key)
        update, indices = self._get_update(stored_name), self._config.get_token_indices(path)
        self._require_shape(key, (len(indices), *update.shape[1:]), f"{path} with its trainable_token_indices")
        if outside := [index for index in indices if not 0 <= index < self._get_shape(stored_name)[0]]:
            raise Refused(
                f"trainable_token_indices has {outside[0]}, and {stored_name} has {update.shape[0]} rows. If the "
                "embedding was resized, save the adapter with `save_embedding_layers=True`"
            )
        self.updates[stored_name] = replace(update, rows=(*update.rows, Rows(key, tuple(indices))))

    def add_lora_module(self, name: str, module: LoraModule) -> None:
        config, parameter = self._config, self._layout.parameters[name]
        is_parameter_target = config.is_target_parameter(name)
        path = name if is_parameter_target else module.path
        is_implied = config.ensure_weight_tying and name in (self._layout.tie or ())
        if not (is_parameter_target or is_implied or config.is_target_module(path)):
            raise FormatError(f"the adapter has {module.keys['A']}, but {CONFIG_NAME} doesn't target {path}")
        for role, option in (("magnitude", "use_dora"), ("bias", "lora_bias")):
            if (role in module.keys) != getattr(config, option):
                state = "has a" if role in module.keys else "has no"
                raise FormatError(f"{path} {state} {role} tensor, and {option} is {getattr(config, option)}")

        is_input_major = parameter.is_input_major or module.is_embedding
        expert_count = self._check_factors(name, parameter, module, config.get_rank(path), is_input_major)
        product = Product(module.keys["A"], module.keys["B"], config.get_scaling(path), is_input_major, expert_count)
        if not math.isfinite(product.scaling):
            raise FormatError(f"{CONFIG_NAME} gives {path} a lora_alpha that isn't finite")
        product = replace(product, magnitude=module.keys.get("magnitude"))
        placed = {
            stored_name: replace(product, expert=expert, first_row=row, is_transposed=is_input_major != is_transposed)
            for stored_name, expert, row, is_transposed in parameter.placements
        }
        for stored_name, placed_product in (placed or {name: product}).items():
            update = self._get_update(stored_name)
            self.updates[stored_name] = replace(update, products=(*update.products, placed_product))
        if key := module.keys.get("bias"):
            if f"{path}.bias" not in self._layout.parameters:
                raise Refused(f"{self._model.name} has no {path}.bias to add {key} to")
            update = self._get_update(stored_name := self._get_stored_name(f"{path}.bias", key))
            self._require_shape(key, update.shape, f"{path}.bias")
            self.updates[stored_name] = replace(update, addends=(Addend(key, product.scaling),))

    def _check_factors(
        self, name: str, parameter: Parameter, module: LoraModule, rank: int, is_input_major: bool
    ) -> int:
        """Check the shapes of a module's tensors, and return the number of experts that they hold."""
        shape, expert_count = parameter.shape, 1
        if parameter.kind in ("experts", "transposed experts"):
            expert_count, shape = shape[0], shape[1:]
        else:
            shape = self._get_shape(self._get_stored_name(name, module.keys["A"]))
        if len(shape) < 2 or rank < 1:
            raise Refused(f"{module.keys['A']} can't apply to {name}, of shape {list(shape)}, at rank {rank}")
        (output_count, *input_shape), total_rank = shape[::-1] if is_input_major else shape, rank * expert_count
        kernel, description = (1,) * (len(shape) - 2), f"{name} {list(shape)} at rank {rank}"
        self._require_shape(module.keys["A"], (total_rank, *input_shape), description)
        self._require_shape(module.keys["B"], (output_count, total_rank, *kernel), description)
        if key := module.keys.get("magnitude"):
            self._require_shape(key, (1, output_count, *kernel) if kernel else (output_count,), description)
        return expert_count

    def resolve_tie(self, untie: bool) -> bool:
        """Give a tied embedding and head their final updates. Returns whether they now differ."""
        if (tie := self._layout.tie) is None:
            return False
        names = [self._get_stored_name(name, name) for name in tie]
        if not self.updates.keys() & names:
            return False
        embedding, head = (self._get_update(name) for name in names)
        if self._copied_modules & {*tie}:
            is_shared = self._config.ensure_weight_tying and tie.embedding in self._copied_modules
            results = [embedding, embedding if is_shared else head]
        elif self._config.ensure_weight_tying:  # The head's factors are the embedding's.
            results = [embedding if embedding.inputs else head] * 2
        else:
            replacement = embedding.replacement or head.replacement
            shared = {
                "replacement": replacement,
                "shape": self._get_shape(names[0]),
                "rows": embedding.rows + head.rows,
            }
            products = [(embedding.products, head.products), (embedding.products + head.products,) * 2][not untie]
            results = [replace(embedding, products=own_products, **shared) for own_products in products]
            if not untie and products[0]:
                self.notes.append(
                    "The embedding and the output head are tied, so each has received the other's update, as with "
                    "merge_and_unload. --untie keeps them apart, as they are in the unmerged adapter"
                )
        first, second = (
            replace(result, base="", replacement=result.replacement and self._get_digest(result.replacement))
            for result in results
        )
        is_untied = first != second
        self.updates[names[0]] = results[0]
        if is_untied or names[1] in self._model.tensor_specs:
            self.updates[names[1]] = replace(results[1], base=head.base, dtype=head.dtype)
        else:
            self.updates.pop(names[1], None)
        return is_untied

    def _get_stored_name(self, name: str, key: str) -> str:
        """The one tensor that holds the parameter `name`, or that would hold it if it is a tied head."""
        placements = self._layout.parameters[name].placements
        if any(placement.expert is not None or placement.is_transposed for placement in placements):
            raise Unsupported(f"the adapter's {key} replaces {name}, which is stored in another layout")
        return placements[0].name if placements else name

    def _get_base_name(self, stored_name: str) -> str:
        if stored_name in self._model.tensor_specs:
            return stored_name
        assert self._layout.tie
        return self._layout.parameters[self._layout.tie.embedding].placements[0].name

    def _get_update(self, stored_name: str) -> TensorUpdate:
        base_name = self._get_base_name(stored_name)
        _, dtype, shape = self._model.tensor_specs[base_name]
        if dtype not in LOW_RANK_DTYPES:
            raise Unsupported(f"{base_name} is {dtype}, and adapters merge into {', '.join(LOW_RANK_DTYPES)} tensors")
        return self.updates.get(stored_name) or TensorUpdate(base_name, dtype, shape, self._scale)

    def _get_shape(self, stored_name: str) -> tuple[int, ...]:
        """The shape after any resizing, which a tied pair shares."""
        tied_names = [self._get_stored_name(name, name) for name in self._layout.tie or ()]
        updates = [self._get_update(name) for name in (tied_names if stored_name in tied_names else [stored_name])]
        return next((update.shape for update in updates if update.replacement), updates[0].shape)

    def _get_digest(self, key: str) -> str:
        return self._adapter.source(key).tensor.sha256

    def _require_shape(self, key: str, expected: tuple[int, ...], description: str) -> None:
        _, dtype, shape = self._adapter.tensor_specs[key]
        if shape != expected:
            raise Refused(
                f"the adapter's {key} has shape {list(shape)}, and {description} needs {list(expected)}. "
                "Check that this is the adapter's base model"
            )
        if dtype not in _FLOAT_DTYPES:
            raise Unsupported(f"the adapter's {key} is {dtype}, and must be one of {', '.join(_FLOAT_DTYPES)}")
