import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import ledger
import surgery
from surgery.merging.adapters import updates
from surgery.merging.adapters.folding import merge_adapter
from surgery.merging.adapters.planning import plan_updates
from surgery.merging.adapters.reading import open_adapter
from tests import tiny
from tests.surgery.merging.adapters.reference import (
    assert_same_weights,
    compute_logits,
    load_model,
    load_with_peft,
    merge_with_peft,
    save_adapter,
)

QUERY = "model.layers.0.self_attn.q_proj.weight"
VOCABULARY_SIZE = len(tiny.build_tokenizer())
GROWN = {"vocabulary_size": VOCABULARY_SIZE + 3}
BOTH_ENDS = ["embed_tokens", "lm_head"]
FUSED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
VARIANTS = {
    "all-linear": ("tied", {"target_modules": "all-linear"}),
    "rslora": ("tied", {"use_rslora": True}),
    "dora": ("tied", {"use_dora": True}),
    "patterns": ("tied", {"rank_pattern": {"1.self_attn.q_proj": 2}, "alpha_pattern": {r"^model.*0\..*v_proj": 3}}),
    "layers": ("tied", {"layers_to_transform": [1], "layers_pattern": "layers"}),
    "regex": ("tied", {"target_modules": r".*\.mlp\..*_proj", "exclude_modules": ["up_proj"]}),
    "mica": ("tied", {"init_lora_weights": "mica"}),
    "bias": ("biased", {"bias": "all"}),
    "lora-bias": ("biased", {"lora_bias": True, "bias": "lora_only"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
    "conv1d-dora": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "use_dora": True}),
    "conv1d-and-head": ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
    "embedding": ("untied", {"target_modules": BOTH_ENDS}),
    "embedding-dora": ("untied", {"target_modules": BOTH_ENDS, "use_dora": True}),
    "tied-embedding": ("tied", {"target_modules": ["embed_tokens"]}),
    "tied-both": ("tied", {"target_modules": BOTH_ENDS}),
    "saved-norms": ("tied", {"modules_to_save": ["norm", "layers.0.mlp"]}),
    "saved-head": ("tied", {"modules_to_save": ["lm_head"]}),
    "saved-embedding": ("gpt2", {"target_modules": ["c_fc"], "modules_to_save": ["wte"]}),
    "saved-both": ("tied", {"modules_to_save": BOTH_ENDS}),
    "saved-and-tied": ("tied", {"modules_to_save": BOTH_ENDS, "ensure_weight_tying": True}),
    "added-tokens": ("tied", GROWN),
    "added-tokens-saved": ("untied", GROWN | {"modules_to_save": BOTH_ENDS}),
    "added-tokens-lora": ("tied", GROWN | {"target_modules": ["embed_tokens", "q_proj"]}),
    "removed-padding": ("untied", {"vocabulary_size": VOCABULARY_SIZE - 3}),
    "trainable-tokens": ("tied", {"trainable_token_indices": [7, 3]}),
    "trainable-added-tokens": ("untied", GROWN | {"trainable_token_indices": {"embed_tokens": [VOCABULARY_SIZE]}}),
    "mixtral": ("mixtral", FUSED | {"rank_pattern": {"experts.down_proj": 2}}),
    "mixtral-legacy-targets": ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
    "qwen3-moe": ("qwen3_moe", {"target_modules": "all-linear"}),
    "granitemoe": ("granitemoe", FUSED),
    "gpt-oss": ("gpt_oss", FUSED),
    "renamed-head": ("gpt_neox", {"target_modules": ["query_key_value", "lm_head"]}),
    "multimodal": ("gemma3", {"target_modules": ["q_proj", "patch_embedding"], "use_dora": True}),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Tiny tensors then span several blocks, as real ones do."""
    monkeypatch.setattr(updates, "_BLOCK_SIZE", 3000)


@pytest.mark.parametrize(("model", "options"), VARIANTS.values(), ids=VARIANTS)
def test_merge_equals_peft(get_checkpoint, tmp_path, model, options):
    checkpoint = get_checkpoint(model)
    adapter = save_adapter(checkpoint, tmp_path / "adapter", **options)
    repository = ledger.init(tmp_path / "model", checkpoint, thin=True)
    merge_adapter(repository.folder, adapter)
    expected = merge_with_peft(checkpoint, adapter, options.get("vocabulary_size"))
    merged = load_model(repository.folder)
    assert_same_weights(merged, expected, 1e-6 if options.get("use_dora") else 2e-7)
    assert merged.config.tie_word_embeddings == expected.config.tie_word_embeddings


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_merge_equals_peft_and_reports_rounding_loss(get_checkpoint, plain_adapter, tmp_path, dtype):
    checkpoint = get_checkpoint("tied", dtype)
    result = merge_adapter(ledger.init(tmp_path / "model", checkpoint).folder, plain_adapter)
    original, merged = (load_model(path).state_dict()[QUERY] for path in (checkpoint, tmp_path / "model"))
    expected = merge_with_peft(checkpoint, plain_adapter).state_dict()[QUERY]
    torch.testing.assert_close(merged, expected, rtol=torch.finfo(dtype).eps, atol=2e-6)
    assert (merged == expected).float().mean() > 0.98
    factors = load_file(plain_adapter / "adapter_model.safetensors")
    a, b = (factors[f"base_model.model.{QUERY.replace('weight', f'lora_{side}.weight')}"] for side in "AB")
    update = 2 * b @ a
    loss = float((merged.float() - original.float() - update).norm() / update.norm())
    assert result.tensors[QUERY] == pytest.approx(loss, rel=0.01)
    assert min(result.tensors.values()) < result.rounding_loss < max(result.tensors.values())


def test_update_below_the_precision_is_reported_as_lost(get_checkpoint, plain_adapter, tmp_path):
    repository = ledger.init(tmp_path / "model", get_checkpoint("tied", torch.bfloat16))
    assert merge_adapter(repository.folder, plain_adapter, scale=1e-5).rounding_loss > 0.99


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "modules_to_save": ["norm"]}], ids=["lora", "dora"])
def test_scale_multiplies_the_whole_change(get_checkpoint, repository, tmp_path, options):
    checkpoint = get_checkpoint("tied")
    adapter = save_adapter(checkpoint, tmp_path / "adapter", **options)
    merge_adapter(repository.folder, adapter, scale=-0.5)
    original, full = load_model(checkpoint).state_dict(), merge_with_peft(checkpoint, adapter).state_dict()
    expected = {name: torch.lerp(original[name], full[name], -0.5) for name in original}
    torch.testing.assert_close(load_model(repository.folder).state_dict(), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "untie"),
    [
        ({"target_modules": ["embed_tokens"]}, True),
        ({"target_modules": ["lm_head"]}, True),
        ({"target_modules": BOTH_ENDS}, True),
        ({"target_modules": BOTH_ENDS, "ensure_weight_tying": True}, False),
    ],
)
def test_tied_targets_can_behave_as_the_unmerged_adapter(get_checkpoint, repository, tmp_path, options, untie):
    adapter = save_adapter(get_checkpoint("tied"), tmp_path / "adapter", **options)
    merge_adapter(repository.folder, adapter, untie=untie)
    merged, expected = load_model(repository.folder), load_with_peft(get_checkpoint("tied"), adapter)
    torch.testing.assert_close(compute_logits(merged), compute_logits(expected), rtol=1e-4, atol=1e-4)
    assert merged.config.tie_word_embeddings != untie


def test_checkpoint_without_the_base_model_prefix(get_checkpoint, tmp_path):
    checkpoint = shutil.copytree(get_checkpoint("gpt2"), tmp_path / "bare")
    weights = checkpoint / "model.safetensors"
    tensors = {name.removeprefix("transformer."): values for name, values in load_file(weights).items()}
    save_file(tensors, weights, {"format": "pt"})
    adapter = save_adapter(checkpoint, tmp_path / "adapter", target_modules=["c_proj"], modules_to_save=["lm_head"])
    merge_adapter(ledger.init(tmp_path / "model", checkpoint).folder, adapter)
    assert_same_weights(load_model(tmp_path / "model"), merge_with_peft(checkpoint, adapter))


def test_tied_head_that_is_stored_follows_the_embedding(repository, get_checkpoint, tmp_path):
    with repository.change("Store the head") as change:
        change.put("lm_head.weight", change.read("model.embed_tokens.weight"))
    merge_adapter(repository.folder, save_adapter(get_checkpoint("tied"), tmp_path / "adapter", **GROWN))
    head, embedding = (repository.tensors()[name] for name in ("lm_head.weight", "model.embed_tokens.weight"))
    assert head.value == embedding.value and head.shape[0] == VOCABULARY_SIZE + 3


def test_adapter_with_one_module_for_each_expert(get_checkpoint, tmp_path):
    """Transformers 4 had such modules, and PEFT converts their factors when it loads them."""
    checkpoint, adapter, generator = get_checkpoint("mixtral"), tmp_path / "adapter", torch.Generator().manual_seed(0)
    tensors = {}
    for name, weight in load_file(checkpoint / "model.safetensors").items():
        if ".experts." in name:
            for side, shape in (("A", (2, weight.shape[1])), ("B", (weight.shape[0], 2))):
                key = f"base_model.model.{name.replace('weight', f'lora_{side}.weight')}"
                tensors[key] = 0.1 * torch.randn(shape, generator=generator)
    adapter.mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "target_modules": ["w1", "w2", "w3"]}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    merge_adapter(ledger.init(tmp_path / "model", checkpoint).folder, adapter)
    assert_same_weights(load_model(tmp_path / "model"), merge_with_peft(checkpoint, adapter))


def test_added_tokens_bring_their_tokenizer_and_roll_back(get_checkpoint, repository, tmp_path):
    with repository.change("Add a file that would override the new tokenizer") as change:
        change.write_file("special_tokens_map.json", b'{"pad_token": "</s>"}')
    before, tokenizer = repository.head, tiny.build_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<a>", "<b>"]})
    adapter = save_adapter(get_checkpoint("tied"), tmp_path / "adapter", **GROWN)
    tokenizer.save_pretrained(adapter)
    result = merge_adapter(repository.folder, adapter)
    assert result.files == ["config.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json"]
    merged = transformers.AutoTokenizer.from_pretrained(repository.folder)
    assert (len(merged), merged.pad_token) == (VOCABULARY_SIZE + 3, "<pad>")
    assert repository.rollback().state == before.state


def test_tokenizer_stays_when_no_token_changes(repository, adapter):
    tiny.build_tokenizer(padding_side="left", chat=True).save_pretrained(adapter)
    result = merge_adapter(repository.folder, adapter)
    assert result.files == [] and "chat_template.jinja" in str(result)


def test_record_names_the_adapter_and_rolls_back(repository, adapter):
    record = merge_adapter(repository.folder, adapter, scale=0.5).record
    config, weights = (
        hashlib.sha256((adapter / name).read_bytes()).hexdigest()
        for name in ("adapter_config.json", "adapter_model.safetensors")
    )
    assert record.details["adapter"] == {"origin": "adapter", "config": config, "weights": weights}
    assert (record.kind, record.details["scale"], record) == ("merge", 0.5, repository.head)
    assert "q_proj.lora_A.weight" in json.dumps(repository.blame(QUERY)[0].to_json())
    assert repository.verify(deep=True, donors=[adapter]).ok
    assert repository.rollback().state == repository.record(0).state


@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 1), (torch.float32, 2.2)])
def test_plain_lora_costs_about_the_size_of_the_adapter(get_checkpoint, tmp_path, dtype, limit):
    """A row of a float32 adapter of rank r has 4r bytes. It is stored in 2r + 4, or for float32 weights in 6r + 8."""
    checkpoint = get_checkpoint("tied", dtype)
    adapter = save_adapter(checkpoint, tmp_path / "adapter", target_modules="all-linear")
    repository = ledger.init(tmp_path / "model", checkpoint)
    merge_adapter(repository.folder, adapter)
    assert (
        repository.export(tmp_path / "patch")["bytes"] < limit * (adapter / "adapter_model.safetensors").stat().st_size
    )


def test_adapter_from_the_hub_is_named_with_its_commit(repository, adapter, tmp_path, monkeypatch):
    snapshot = shutil.copytree(adapter, tmp_path / "cache/models--org--name/snapshots/abc123")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **options: snapshot)
    assert merge_adapter(repository.folder, "org/name").record.details["adapter"]["origin"] == "org/name@abc123"


def test_command(repository, adapter, run):
    code, result = run(surgery, "merge", repository.folder, "--adapter", adapter, "--scale", 2, "--json")
    assert (code, result["scale"], result["record"]["digest"]) == (0, 2, repository.head.digest)
    code, output = run(surgery, "merge", repository.folder, "--adapter", adapter)
    assert code == 0 and repository.head.digest[:12] in output and len(output.splitlines()) == 3


def test_dry_run_measures_and_changes_nothing(repository, adapter):
    preview = merge_adapter(repository.folder, adapter, dry_run=True)
    assert preview.record is None and repository.head.number == 0 and repository.verify().ok
    assert preview.tensors == merge_adapter(repository.folder, adapter).tensors
    json.dumps(preview.to_json())


@pytest.mark.parametrize("variant", ["all-linear", "saved-head", "added-tokens-lora", "dora"])
def test_pure_update_gives_the_bytes_of_a_merge(get_checkpoint, repository, tmp_path, variant):
    adapter = save_adapter(get_checkpoint("tied"), tmp_path / "adapter", **VARIANTS[variant][1])
    plan = plan_updates(ledger.Donor(repository.folder), open_adapter(adapter), 0.7)
    record = merge_adapter(repository.folder, adapter, scale=0.7).record
    assert plan.updates.keys() == {change.name for change in record.changes} - {None}
    tensors = load_file(adapter / "adapter_model.safetensors")
    for name, update in plan.updates.items():
        inputs = [tensors[key].numpy() for key in update.inputs]
        values = updates.apply_update(json.loads(json.dumps(update.settings)), repository.read(update.base, 0), *inputs)
        np.testing.assert_array_equal(values, repository.read(name), strict=True)


def test_plain_merge_imports_neither_torch_nor_transformers(repository, adapter):
    program = (
        "import sys; from surgery.merging.adapters.folding import merge_adapter; merge_adapter(*sys.argv[1:]);"
        "print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    )
    output = subprocess.check_output([sys.executable, "-c", program, repository.folder, adapter], text=True)
    assert (output, repository.head.kind) == ("[]\n", "merge")
