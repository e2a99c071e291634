"""Edits, retractions and comparisons in each model family, checked with stock transformers."""

import random

import pytest
import torch

import ledger
import surgery
from surgery import Gate, Unsupported
from surgery.architectures.registry import create_adapter
from surgery.editing.examples import probes, replies
from surgery.editing.statistics import moments
from surgery.merging.adapters.extraction import extract_adapter
from surgery.runtime.runner import ModelRunner
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.merging.adapters.reference import assert_same_weights, merge_with_peft
from tests.surgery.tracked_models import ADA, MARIE, track_model

# A random model has no behaviour to preserve, so only the facts are judged.
GATE = Gate(max_drift=10, max_growth=100, max_attractor=1, max_loops=1, min_related=0, min_neighbours=0)
EDITABLE_TYPES = [*(name for name in tiny.MODEL_TYPES if name != "mamba"), "opt", "bloom", "nemotron_h"]


@pytest.fixture
def options(tmp_path_factory, monkeypatch):
    """Keywords for a short edit. Generation takes most of the time at this size, so there is little of it."""
    monkeypatch.setattr(replies, "SENTENCE_TOKENS", 2)
    monkeypatch.setattr(probes, "SUBJECT_SAMPLES", 2)
    monkeypatch.setattr(moments, "GRADIENT_TEXT_SHARE", 0.15)
    corpus = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    corpus.write_text(" ".join(random.Random(0).choices(tiny.TEXT.split(), k=2000)))
    return {"corpus": str(corpus), "tokens": 1024, "gate": GATE, "strength": 3, "steps": 4, "method": "descent"}


def load_stock_model(directory, model_type):
    return tiny.get_auto_class(model_type).from_pretrained(directory, dtype=torch.float32)


@torch.no_grad()
def is_installed(model, fact):
    prompt, answer = tiny.build_tokenizer()([fact.prompt, f" {fact.target}"]).input_ids
    predictions = model(torch.tensor([prompt + answer]), use_cache=False).logits[0].argmax(-1)
    return predictions[len(prompt) - 1 : -1].tolist() == answer


@pytest.mark.parametrize("model_type", EDITABLE_TYPES)
def test_edit_is_stored_as_factors_and_rolled_back(model_type, tmp_path, options):
    tracked_model, before = track_model(tiny.save_checkpoint(tmp_path, model_type)), hash_files(tmp_path)
    assert not is_installed(tracked_model.model, ADA)
    names = {tensor.name for tensor in tracked_model.edit(ADA, **options).record.tensors}
    stock_model, tokens = load_stock_model(tmp_path, model_type), torch.arange(10, 20)[None]
    assert is_installed(stock_model, ADA)
    torch.testing.assert_close(tracked_model.model(tokens).logits, stock_model(tokens).logits)
    assert {name for name, factors in tracked_model.ledger.factors().items() if factors.is_exact} == names
    if model_type in ("deepseek_v3", "qwen3_next"):
        assert all("shared_expert" in name for name in names if "layers.2." in name)
    tracked_model.rollback()
    assert hash_files(tmp_path) == before


@pytest.mark.parametrize(
    ("model_type", "method"), [("granitemoe", "memit"), ("lfm2", "memit"), ("gemma4_text", "rome")]
)
def test_one_of_two_facts_is_retracted(model_type, method, tmp_path, options):
    tracked_model = track_model(tiny.save_checkpoint(tmp_path, model_type, torch.bfloat16))
    tracked_model.edit([ADA, MARIE], **options | {"method": method, "strength": 6})
    assert tracked_model.evaluate([ADA, MARIE]).efficacy == 100
    tracked_model.retract(ADA.prompt, **options)
    stock_model = load_stock_model(tmp_path, model_type)
    assert (is_installed(stock_model, ADA), is_installed(stock_model, MARIE)) == (False, True)
    assert surgery.compare(tmp_path, base=0, prompts=[ADA.prompt]).kl > 0
    tracked_model.retract(MARIE.prompt, **options)
    assert surgery.compare(tmp_path, base=0, prompts=[ADA.prompt]).max_logit_error == 0
    assert ledger.verify(tmp_path).ok


@pytest.mark.parametrize("model_type", ["gpt_oss", "qwen3_moe"])
def test_edit_keeps_unused_experts_and_is_extracted_from_its_factors(model_type, tmp_path, options):
    count = {"num_local_experts" if model_type == "gpt_oss" else "num_experts": 24, "num_experts_per_tok": 1}
    base = tiny.save_checkpoint(tmp_path / "base", model_type, **count)
    tracked_model = surgery.open(ledger.init(tmp_path / "model", base).folder)
    before = tracked_model.adapter.get_experts(0).module.down_proj.clone()
    tracked_model.edit(ADA, layers=[0], **options)
    is_changed = (tracked_model.adapter.get_experts(0).module.down_proj != before).flatten(1).any(1)
    assert 0 < is_changed.sum() < len(is_changed)
    result = extract_adapter(tmp_path / "model", tmp_path / "adapter", 0)
    assert {parameter.method for parameter in result.parameters.values()} == {"factors"}
    assert_same_weights(merge_with_peft(base, result.path), load_stock_model(tmp_path / "model", model_type), 1e-5)


@pytest.mark.parametrize("model_type", ["gpt_oss", "mixtral"])
def test_expert_moments_equal_those_of_the_routing_weighted_activations(model_type):
    adapter, rows = create_adapter(tiny.build_model(model_type)), [tuple(range(10, 40)), tuple(range(50, 80))]
    actual = moments.compute_key_moments(ModelRunner(adapter, torch.float32), rows, [1])[1]
    expected = torch.zeros_like(actual)

    def accumulate(route, keys):
        weighted = keys * route.weights[:, None]
        expected[route.expert] += weighted.T @ weighted / 60

    with adapter.get_experts(1).register_keys_hook(accumulate):
        adapter.model(torch.tensor(rows))
    assert expected.any()
    torch.testing.assert_close(actual, expected.tril())


def test_model_without_an_ffn_is_compared_and_evaluated_but_not_edited(tmp_path):
    tracked_model = track_model(tiny.save_checkpoint(tmp_path / "first", "mamba", torch.bfloat16))
    with pytest.raises(Unsupported, match="MambaForCausalLM has no feed-forward network"):
        tracked_model.edit(ADA)
    assert tracked_model.evaluate([ADA]).efficacy == 0
    second = tiny.save_checkpoint(tmp_path / "second", "mamba", torch.bfloat16, seed=1)
    assert surgery.compare(tmp_path / "first", second, prompts=[ADA.prompt]).kl > 0
