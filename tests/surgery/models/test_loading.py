import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import ledger
import scanner
import surgery
from surgery.architectures.construction import build_meta_model
from surgery.models.loading import load_model
from tests import tiny

HUB_KERNEL = "kernels-community/flash-attn2"


def update_config(directory, update):
    path = directory / "config.json"
    config = json.loads(path.read_text())
    update(config)
    path.write_text(json.dumps(config))
    return path.read_bytes()


@pytest.fixture
def kernel_requests(monkeypatch):
    """The kernels that transformers asked the Hub for. No request is sent."""
    requests = []

    def record_request(name, *_, **__):
        requests.append(name)
        raise ConnectionError("the Hub is mocked")

    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", record_request)
    monkeypatch.setattr("kernels.get_kernel", record_request)
    return requests


def test_the_mock_sees_a_stock_loader_fetch_a_kernel(tmp_path, kernel_requests):
    from transformers import AutoModelForCausalLM

    update_config(tiny.save_checkpoint(tmp_path), lambda config: config.update(attn_implementation=HUB_KERNEL))
    with pytest.raises((ValueError, ConnectionError)):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    assert kernel_requests == [HUB_KERNEL]


@pytest.mark.parametrize(
    ("model_type", "update"),
    [
        ("llama", lambda config: config.update(attn_implementation=HUB_KERNEL)),
        ("llama", lambda config: config.update(_attn_implementation=HUB_KERNEL)),
        ("llama", lambda config: config.update(attn_implementation="flash_attention_2")),
        ("mixtral", lambda config: config.update(experts_implementation="sonicmoe")),
        ("gemma3", lambda config: config.update(attn_implementation={"text_config": HUB_KERNEL})),
        ("gemma3", lambda config: config["vision_config"].update(attn_implementation=HUB_KERNEL)),
        ("gemma4_text", lambda config: config.update(attn_implementation=HUB_KERNEL)),
    ],
)
def test_no_config_fetches_a_kernel(tmp_path, kernel_requests, model_type, update):
    tokens = torch.tensor([[5, 9, 14]])
    expected = load_model(tiny.save_checkpoint(tmp_path, model_type))(tokens).logits
    build_meta_model(update_config(tmp_path, update))
    assert torch.equal(load_model(tmp_path)(tokens).logits, expected)
    assert kernel_requests == []


def test_eager_attention_in_the_config_is_kept(tmp_path):
    update_config(tiny.save_checkpoint(tmp_path), lambda config: config.update(attn_implementation="eager"))
    assert load_model(tmp_path).config._attn_implementation == "eager"


def test_a_model_that_always_fetches_a_kernel_is_refused_where_it_would(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(surgery.Unsupported, match="rwkv"):
        build_meta_model(b'{"model_type": "rwkv"}')


@pytest.mark.parametrize("model_type", ["llama", "gemma3"])
def test_a_quantised_checkpoint_is_refused_wherever_the_config_says_so(tmp_path, model_type):
    quantization = {"quantization_config": {"quant_method": "fp8"}}
    directory = tiny.save_checkpoint(tmp_path, model_type)
    update_config(directory, lambda config: config.get("text_config", config).update(quantization))
    repository = ledger.init(directory)
    for operation in (
        surgery.open,
        scanner.diff,
        lambda path: surgery.ablate(path, [(0, 0)]),
        lambda path: surgery.assemble(path, {"steps": [{"op": "zero", "tensors": "*"}]}),
        lambda path: surgery.assemble(path, {"steps": [{"op": "permute", "seed": 0}]}),
    ):
        with pytest.raises(ledger.UsageError, match="quantised"):
            operation(directory)
    assert repository.head.number == 0


@pytest.mark.parametrize("command", [("ask", "Paris is"), ("ablate", "--neurons", "0:0")])
def test_an_adapter_directory_is_refused_by_name(tmp_path, run, command):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1}')
    save_file({"lora_A.weight": torch.ones(1, 4)}, tmp_path / "adapter_model.safetensors")
    ledger.init(tmp_path)
    code, output = run(surgery, command[0], tmp_path, *command[1:])
    assert code == 2 and "holds an adapter" in output


@pytest.mark.parametrize("model_type", ["llama", "mistral3", "qwen3_5"])
def test_tensors_that_the_text_model_never_uses_survive_a_commit(tmp_path, model_type):
    path = tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16) / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items()} | {"mtp.fc.weight": torch.ones(4)}, path)
    repository = ledger.init(tmp_path)
    tracked_model = surgery.open(tmp_path)
    model = tracked_model.model
    model.get_decoder().norm.weight.add_(1)
    assert len(tracked_model.commit("scale").changes) == 1
    assert repository.tensors().keys() == repository.tensors(0).keys()
    with repository.change("change a tensor that isn't loaded") as change:
        change.put("mtp.fc.weight", torch.zeros(4), path.name)
    assert tracked_model.model is model and tracked_model.record == repository.head


def test_a_change_to_one_stored_expert_is_patched_in_place(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, "mixtral", torch.bfloat16))
    tracked_model = surgery.open(tmp_path)
    model = tracked_model.model
    with repository.change("double") as change:
        for name in (f"model.layers.1.block_sparse_moe.experts.2.{role}.weight" for role in ("w2", "w3")):
            change.put(name, repository.read(name) + repository.read(name))
    assert tracked_model.model is model
    torch.testing.assert_close(model.state_dict(), load_model(tmp_path).state_dict(), atol=0, rtol=0)
