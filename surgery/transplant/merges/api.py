"""`surgery.merge` and `surgery.plan_merge`."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

import ledger
from ledger import LEDGER_DIRECTORY, Json, StrPath, UsageError, require_empty_directory, require_outside
from surgery.errors import reject_peft_adapter
from surgery.evaluation.comparison import parse_criteria
from surgery.merging.backends import select_backend
from surgery.merging.chat_templates import TEMPLATE_FILE, resolve_chat_template
from surgery.merging.config import MergeConfig, MergeConfigLike, ModelReference, read_merge_config
from surgery.transplant.assembler import Transplant, execute_plan
from surgery.transplant.draft import Draft
from surgery.transplant.merges.compiler import MergeCompiler
from surgery.transplant.merges.parents import TOKENIZER_FILE, Parent, ParentRegistry
from surgery.transplant.plan import GRAFTS_PREFIX, TransplantPlan, diff_settings, encode_json

# The files that belong to the weights, and so are replaced with them. A licence or a README isn't one.
_MODEL_FILE = re.compile(
    rf"{TOKENIZER_FILE.pattern}|(generation_|(video_)?preprocessor_|processor_)?config\.json"
    r"|(modeling|configuration|tokenization|(image_)?processing)_\w+\.py"
)
_GENERATION_CONFIG = re.compile(r"generation_config\.json")


def merge(
    folder: StrPath,
    config: MergeConfigLike,
    *,
    seed: int = 0,
    require: Sequence[str] = (),
    prompts: Sequence[str] | None = None,
    device: Any = None,
    message: str | None = None,
    thin: bool = False,
    dry_run: bool = False,
) -> Transplant:
    """Merge models as a mergekit config says, as one signed record.

    Args:
        folder: An absent or empty directory to create, or a tracked directory whose model is replaced.
        config: The path of a YAML file, or the same data as a dictionary.
        seed: For the methods that drop values at random.
        require: Conditions such as "kl <= 0.5", on the result against the tracked model, or else against the base.
        prompts: The texts that the conditions are measured on. By default ten built-in ones.
        device: `cpu`, or a CUDA device. By default CUDA if it is available. The result is the same on each.
        message: The record's message, which is public.
        thin: A new directory keeps no second copy of its weights in the store.
        dry_run: Compute the merge and check the conditions, and write nothing.

    Returns:
        The record, and each tensor's provenance.

    Raises:
        UsageError: The config is invalid or has an unsupported key, or the models don't fit each other.
        Refused: A condition isn't met, or the result isn't finite in its dtype.
        IntegrityError: `folder` or a tracked parent has an unrecorded change.
    """
    if thin and _is_tracked(folder):
        raise UsageError(f"only a new directory can be thin, and {folder} is tracked already")
    plan = _compile_merge(folder, config, seed, require, prompts, device, message)
    return execute_plan(Path(folder), plan, thin=thin, dry_run=dry_run)


def plan_merge(
    folder: StrPath, config: MergeConfigLike, *, seed: int = 0, device: Any = None, message: str | None = None
) -> TransplantPlan:
    """Check a merge and hash its inputs, without computing or writing it. The arguments are those of `merge`.

    Returns:
        The plan, whose `stage` or `build` adds the merge to a change.

    Raises:
        UsageError: The config is invalid or has an unsupported key, or the models don't fit each other.
    """
    return _compile_merge(folder, config, seed, (), None, device, message).hash_inputs()


def _is_tracked(directory: StrPath) -> bool:
    return Path(directory, LEDGER_DIRECTORY).exists()


def _compile_merge(
    directory: StrPath,
    config_like: MergeConfigLike,
    seed: int,
    require: Sequence[str],
    prompts: Sequence[str] | None,
    device: Any,
    message: str | None,
) -> TransplantPlan:
    config, root = read_merge_config(config_like)
    criteria, backend, in_place = (
        parse_criteria([require] if isinstance(require, str) else require),
        select_backend(device),
        _is_tracked(directory),
    )
    if not isinstance(seed, int) or not 0 <= seed < 2**53:
        raise UsageError(f"seed is {seed!r}, and must be an integer from 0 to 2**53 - 1")
    if isinstance(prompts, str) or (prompts is not None and not criteria):
        raise UsageError("`prompts` is a list of texts for the conditions of `require`, and needs one")
    if in_place:
        ledger.open(directory).recover()
    else:
        require_empty_directory(Path(directory))
    registry = ParentRegistry(root)
    compiler = MergeCompiler(config, registry, seed)
    for parent in registry:
        if not in_place and parent.donor.record:
            require_outside(parent.donor.folder, directory)
    result = compiler.compile_result()
    tensors, model = result.export_tensors(), Draft(ledger.Donor(directory)) if in_place else compiler.template
    origins = list(dict.fromkeys(origin for parent in registry for origin in parent.origins))
    files = _build_files(config, compiler, result)
    if in_place:
        _require_replaceable(model, result, config)
    else:
        files["README.md"] = _build_model_card(compiler, origins)
    current = {path: model.donor.read_file(path) for path in model.donor.companions if _MODEL_FILE.fullmatch(path)}
    changed_files: dict[str, bytes | None] = dict.fromkeys(current.keys() - files.keys())
    changed_files |= {path: data for path, data in files.items() if data != current.get(path)}
    if not in_place:
        changed_files["mergekit_config.yml"] = None  # It would describe how the template was made.
    names = ", ".join(re.sub(r"@[0-9a-f]{40}", "", parent.name) for parent in compiler.parents)
    return TransplantPlan(
        model=model.donor,
        in_place=in_place,
        message=message or f"Merge {names} with {compiler.method.name}",
        kind="merge",
        description={"merge": _describe_config(config, registry), "parents": origins, "seed": seed},
        tensors=tensors,
        touched=tuple(tensors),
        files=changed_files,
        settings=diff_settings(model.read_stored_config(), result.config),
        criteria=criteria,
        prompts=None if prompts is None else tuple(prompts),
        backend=backend,
    )


def _build_files(config: MergeConfig, compiler: MergeCompiler, result: Parent) -> dict[str, bytes]:
    """The result's `_MODEL_FILE`s."""
    files = result.read_files(_MODEL_FILE)
    if result.config != json.loads(files.get("config.json", b"{}")):
        files["config.json"] = encode_json(result.config)
    if vocabulary := compiler.vocabulary:
        # The generation config names the tokens that end a reply, so it goes with the tokenizer.
        kept = (path for path in files if not TOKENIZER_FILE.fullmatch(path) and not _GENERATION_CONFIG.fullmatch(path))
        files = {path: files[path] for path in kept} | vocabulary.source.read_files(_GENERATION_CONFIG)
        files |= vocabulary.tokenizer.files
    tokenizers = (parent.read_files(TOKENIZER_FILE) for parent in dict.fromkeys([compiler.template, *compiler.parents]))
    if config.chat_template and (template := resolve_chat_template(config.chat_template, tokenizers)):
        files[TEMPLATE_FILE] = template.encode()
        files.pop("chat_template.json", None)
        # transformers prefers the file, and other loaders the key.
        if b'"chat_template"' in files.get("tokenizer_config.json", b""):
            fields = json.loads(files["tokenizer_config.json"])
            files["tokenizer_config.json"] = encode_json(fields | {"chat_template": template})
    return files


def _require_replaceable(model: Draft, result: Parent, config: MergeConfig) -> None:
    reject_peft_adapter(model.name, model.donor.files)
    shapes = [{name: tensor.shape for name, tensor in draft.tensors.items()} for draft in (model, result)]
    if any(path.startswith(GRAFTS_PREFIX) for path in model.donor.files) and (config.slices or shapes[0] != shapes[1]):
        raise UsageError(f"{model.name} has a graft, which wouldn't follow its layers: merge into a new directory")


def _describe_config(config: MergeConfig, registry: ParentRegistry) -> Json:
    """The config for the record, which is public: each model goes by its origin, and no path is left."""

    def replace_references(value: Any, key: str | None = None) -> Any:
        is_reference = key in ("model", "base_model") or (
            key in ("source", "tokenizer_source") and not _is_keyword(value)
        )
        if is_reference:
            return "+".join(registry.open_parent(msgspec.convert(value, ModelReference)).origins)
        if isinstance(value, dict):
            return {name: replace_references(item, None if key == "tokens" else name) for name, item in value.items()}
        return [replace_references(item) for item in value] if isinstance(value, list | tuple) else value

    return dict(replace_references(msgspec.to_builtins(config)))


def _is_keyword(source: Any) -> bool:
    return source in ("union", "base") or (isinstance(source, dict) and "kind" in source)


def _build_model_card(compiler: MergeCompiler, origins: Sequence[str]) -> bytes:
    """The template's own card would describe another model."""
    hub_ids = [origin.partition("@")[0] for origin in origins if "/" in origin]
    metadata = [f"base_model: {json.dumps(list(dict.fromkeys(hub_ids)))}"] * bool(hub_ids) + ["tags: [merge]"]
    summary = f"A `{compiler.method.name}` merge of these models. Record 0 of its ledger has the configuration."
    return "\n".join(["---", *metadata, "---", "", summary, "", *(f"- `{origin}`" for origin in origins), ""]).encode()
