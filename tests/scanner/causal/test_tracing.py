import numpy as np
import pytest
import torch

import ledger
import scanner
import surgery
from scanner.causal import hooked_patching, patching, tracing
from surgery.architectures.registry import create_adapter
from tests import tiny
from tests.scanner.causal import reference

PROMPT, SUBJECT = "The Eiffel Tower is in", "Eiffel Tower"


@pytest.mark.parametrize(
    ("model_type", "site", "window"),
    [
        ("gpt2", "residual", 1),
        ("gpt2", "attention", 2),
        ("llama", "residual", 1),
        ("llama", "ffn", 3),
        ("gemma2", "ffn", 1),
        ("gpt_neox", "attention", 1),
        ("granitemoe", "ffn", 2),
        ("gpt_oss", "attention", 1),
        ("deepseek_v3", "ffn", 1),
        ("qwen3_next", "ffn", 1),
        ("llama4_text", "ffn", 1),
        ("lfm2", "ffn", 2),
        ("lfm2", "residual", 1),
        ("falcon_h1", "attention", 1),
        ("mamba", "residual", 1),
        ("gemma4", "residual", 1),
    ],
)
def test_the_batched_trace_equals_the_reference(tmp_path, monkeypatch, model_type, site, window):
    monkeypatch.setattr(patching, "_BATCH_TOKENS", 40)
    monkeypatch.setattr(hooked_patching, "_BATCH_TOKENS", 70)
    tokenizer = tiny.build_tokenizer(bos=model_type != "gpt2")
    ledger.init(tiny.save_checkpoint(tmp_path, model_type, tokenizer=tokenizer))
    tracked_model = surgery.open(tmp_path)
    result = scanner.trace(tracked_model, PROMPT, SUBJECT, "Rome is", site=site, window=window, samples=3)
    assert "".join(result.tokens[index] for index in result.subject) == " " + SUBJECT

    noise = tracing.draw_noise(tracked_model.adapter, len(result.subject), scanner.TraceSettings(samples=3))
    prompt, answer = tokenizer(PROMPT).input_ids, tokenizer(" Rome is", add_special_tokens=False).input_ids
    clean, corrupted, restored = reference.compute_trace(
        tracked_model.adapter, prompt, answer, result.subject, noise, site, window
    )
    np.testing.assert_allclose([result.clean, result.corrupted], [clean, corrupted], rtol=1e-3)
    np.testing.assert_allclose(result.restored, restored, rtol=1e-3)
    assert np.ptp(restored) > 0.01 * corrupted


def test_a_site_that_no_layer_has_is_refused(tmp_path):
    ledger.init(tiny.save_checkpoint(tmp_path, "mamba"))
    with pytest.raises(surgery.Unsupported, match="ffn"):
        scanner.trace(tmp_path, PROMPT, SUBJECT, site="ffn")


def test_the_default_answer_is_the_most_probable_token_and_nothing_is_recorded(tmp_path):
    repository, tokenizer = ledger.init(tiny.save_checkpoint(tmp_path)), tiny.build_tokenizer()
    result = scanner.trace(tmp_path, "France has its capital in", "France")
    max_probability = (
        tiny.build_model()(torch.tensor([tokenizer("France has its capital in").input_ids]))
        .logits[0, -1]
        .softmax(-1)
        .max()
    )
    assert result.clean == pytest.approx(float(max_probability), rel=1e-4) == result.restored[-1, -1]
    assert repository.head.number == 0


@pytest.mark.parametrize("options", [{"site": "head"}, {"window": 3}, {"samples": 0}, {"noise": 0}])
def test_bad_options_are_refused_before_the_model_is_loaded(options):
    with pytest.raises(ledger.UsageError, match=next(iter(options))):
        scanner.trace("absent", PROMPT, SUBJECT, **options)


@pytest.mark.parametrize(
    ("model_type", "config", "scale"),
    [("granite", {"embedding_multiplier": 12.0}, 12), ("gemma2", {}, 8), ("gpt2", {}, 1)],
)
def test_the_noise_is_three_standard_deviations_of_what_layer_0_receives(model_type, config, scale):
    model = tiny.build_model(model_type, **config)
    noise = tracing.draw_noise(create_adapter(model), 20, scanner.TraceSettings())
    assert float(noise.std()) == pytest.approx(3 * scale * float(model.get_input_embeddings().weight.std()), rel=0.05)
