import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ledger
from ledger import FormatError, IntegrityError, Refused, UsageError
from surgery.errors import Unsupported
from surgery.merging.adapters.folding import merge_adapter
from tests.surgery.merging.adapters.reference import save_adapter

PREFIX = "base_model.model."
QUERY = f"{PREFIX}model.layers.1.self_attn.q_proj"
A, B = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
MISSING_A, MISSING_B = (key.replace(".1.", ".9.") for key in (A, B))


def assert_refused(repository, adapter, error_type, named, **options):
    head = repository.head
    with pytest.raises(error_type) as raised:
        merge_adapter(repository.folder, adapter, **options)
    assert named in str(raised.value)
    assert repository.head == head and repository.verify().ok


def update_config(adapter, **fields):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def update_tensors(adapter, tensors):
    path = adapter / "adapter_model.safetensors"
    save_file({key: value for key, value in (load_file(path) | tensors).items() if value is not None}, path)


@pytest.mark.parametrize(
    ("fields", "error_type", "named"),
    [
        ({"peft_type": "IA3"}, Unsupported, "IA3"),
        ({"layer_replication": [[0, 2], [1, 2]]}, Unsupported, "layer_replication"),
        ({"alora_invocation_tokens": [4]}, Unsupported, "alora_invocation_tokens"),
        ({"use_future_variant": True}, Unsupported, "use_future_variant"),
        ({"init_lora_weights": "pissa_niter_4"}, Unsupported, "init_lora_weights"),
        ({"init_lora_weights": "olora"}, Unsupported, "init_lora_weights"),
        ({"r": "four"}, FormatError, "$.r"),
        ({"r": 8}, Refused, "rank 8"),
        ({"rank_pattern": {"q_proj": 0}}, Refused, "rank 0"),
        ({"lora_alpha": float("inf")}, FormatError, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, FormatError, "'('"),
        ({"use_dora": True}, FormatError, "use_dora"),
        ({"lora_bias": True}, FormatError, "lora_bias"),
        ({"target_modules": ["v_proj"]}, FormatError, "q_proj"),
        ({"exclude_modules": ".*q_proj"}, FormatError, "q_proj"),
        ({"layers_to_transform": 0}, FormatError, "layers.1"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_config_is_refused(repository, adapter, fields, error_type, named):
    update_config(adapter, **fields)
    assert_refused(repository, adapter, error_type, named)


@pytest.mark.parametrize(
    ("tensors", "error_type", "named"),
    [
        ({MISSING_A: torch.ones(4, 64), MISSING_B: torch.ones(64, 4)}, Refused, MISSING_A),
        ({f"{PREFIX}score.weight": torch.ones(2, 64)}, Refused, "score.weight"),
        ({f"{PREFIX}model.norm.weight": torch.ones(65)}, Refused, "[65]"),
        ({B: torch.ones(32, 4)}, Refused, B),
        ({B: None}, FormatError, A),
        ({B: torch.ones(64, 4, dtype=torch.int8)}, Unsupported, "I8"),
        ({B: torch.full((64, 4), torch.nan)}, Refused, B),
        ({f"{PREFIX}model.norm.weight": torch.full((64,), torch.inf)}, Refused, "model.norm.weight"),
        ({f"{QUERY}.lora_E": torch.ones(4)}, Unsupported, "lora_E"),
    ],
    ids=["layer", "classifier", "saved-shape", "shape", "half-pair", "dtype", "nan", "saved-infinity", "unknown"],
)
def test_tensor_is_refused(repository, adapter, tensors, error_type, named):
    update_tensors(adapter, tensors)
    assert_refused(repository, adapter, error_type, named)


def test_result_that_overflows_the_dtype_is_refused(get_checkpoint, adapter, tmp_path):
    repository = ledger.init(tmp_path / "model", get_checkpoint("tied", torch.float16))
    assert_refused(repository, adapter, UsageError, "_proj.weight", scale=1e9)


@pytest.mark.parametrize("scale", [float("nan"), "1"])
def test_invalid_scale_is_refused(repository, adapter, scale):
    assert_refused(repository, adapter, UsageError, "scale", scale=scale)


def test_pickled_adapter_is_refused_with_a_remedy(repository, adapter):
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert_refused(repository, adapter, FormatError, "save_pretrained")


def test_model_is_not_an_adapter(repository, get_checkpoint):
    assert_refused(repository, get_checkpoint("tied"), UsageError, "adapter_config.json")


@pytest.mark.parametrize("text", ["{", "[]"])
def test_config_that_is_no_json_object_is_refused(repository, adapter, text):
    (adapter / "adapter_config.json").write_text(text)
    assert_refused(repository, adapter, FormatError, "adapter_config.json")


def test_truncated_weights_are_refused(repository, adapter):
    path = adapter / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-8])
    assert_refused(repository, adapter, FormatError, "adapter_model.safetensors")


def test_config_with_a_bom_and_disabled_unknown_options_is_read(repository, adapter):
    expected = merge_adapter(repository.folder, adapter).record.state
    repository.rollback()
    update_config(adapter, enable_lora=None, merge_weights=False)
    path = adapter / "adapter_config.json"
    path.write_text(path.read_text() + "\r\n", encoding="utf-8-sig")
    assert merge_adapter(repository.folder, adapter).record.state == expected


def test_resizing_one_end_of_an_untied_model_is_refused(get_checkpoint, adapter, tmp_path):
    update_tensors(adapter, {f"{PREFIX}model.embed_tokens.weight": torch.ones(600, 64)})
    assert_refused(ledger.init(tmp_path / "model", get_checkpoint("untied")), adapter, Refused, "lm_head.weight")


def test_token_index_outside_the_vocabulary_is_refused(repository, get_checkpoint, tmp_path):
    adapter = save_adapter(get_checkpoint("tied"), tmp_path / "adapter", trainable_token_indices=[3])
    update_config(adapter, trainable_token_indices=[600])
    assert_refused(repository, adapter, Refused, "600")


def test_quantized_model_is_refused(repository, adapter):
    config = json.loads(repository.read_file("config.json")) | {"quantization_config": {"quant_method": "fp8"}}
    with repository.change("Quantize") as change:
        change.write_file("config.json", json.dumps(config).encode())
    assert_refused(repository, adapter, Unsupported, "quantised")


def test_unrecorded_change_is_not_overwritten(repository, adapter):
    path = repository.folder / "model.safetensors"
    save_file({name: values + 1 for name, values in load_file(path).items()}, path, {"format": "pt"})
    edited = path.read_bytes()
    with pytest.raises(IntegrityError):
        merge_adapter(repository.folder, adapter)
    assert path.read_bytes() == edited
