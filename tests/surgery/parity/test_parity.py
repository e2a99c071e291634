import copy
import json
import re
from functools import partial

import pytest
import torch
from click.testing import CliRunner

import ledger
from benchmarks.parity_speed import run_prefix_tree
from surgery.architectures.registry import create_adapter
from surgery.cli.parity import parity
from surgery.parity import gate, paths, shared_prefix
from surgery.parity.gate import check_parity
from surgery.parity.paths import Prefill, run_cold_path, warm_path
from surgery.parity.results import ParityRefused
from surgery.runtime.runner import ModelRunner
from tests import tiny

SMALL = {"prefixes": [40], "bursts": [3], "suffix": 5}
GATED = {"intermediate_size": 96, "num_key_value_heads": 2}
MAMBA = GATED | {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
MAMBA2 = {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16}
ALTERNATING = ["linear_attention", "full_attention"] * 2
RECURRENT = {
    "bamba": {},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "granitemoehybrid": MAMBA | {"layer_types": ALTERNATING, "num_local_experts": 2, "shared_intermediate_size": 64},
    "nemotron_h": GATED
    | {"hybrid_override_pattern": "M*M-", "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8}
    | {"n_groups": 1, "chunk_size": 16, "head_dim": 16},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "mamba_d_state": 8, "chunk_size": 16},
    "mamba2": MAMBA2,
}
STEPWISE = {
    "mamba": {},
    "falcon_mamba": {"state_size": 8},
    "jamba": GATED | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    "zamba": GATED | {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0, "num_key_value_heads": 4},
}


def make_tokens(*shape):
    return torch.randint(2, 300, shape, generator=torch.Generator().manual_seed(len(shape)))


def expect_refusal(model, path=None, **workload):
    with pytest.raises(ParityRefused) as caught:
        check_parity(model, path, **SMALL | workload)
    assert not re.search("timing|second|speed", json.dumps(caught.value.to_json(), allow_nan=False))
    return caught.value


def get_unmet_metrics(error):
    return {limit.metric for limit in error.checks[-1].unmet_limits}


@pytest.mark.parametrize("kind", [*tiny.EDITABLE, "mixtral", "bloom", *RECURRENT, *STEPWISE])
def test_warm_path_passes_on_each_architecture(kind):
    result = check_parity(tiny.build_model(kind, **(RECURRENT | STEPWISE).get(kind, {})), **SMALL)
    assert [check.burst for check in result.checks] == [3, 8] and [timing.burst for timing in result.timings] == [3]
    assert all(check.max_logit_error < 1e-4 and check.prefix_effect > 0.1 for check in result.checks)


@pytest.mark.parametrize("kind", ["mamba", "jamba"])
def test_path_that_drops_recurrent_state_is_refused(kind, monkeypatch):
    model = tiny.build_model(kind, **STEPWISE[kind] | {"initializer_range": 0.3})
    monkeypatch.setattr(Prefill, "_needs_stepwise_decoding", lambda *_: False)
    assert "kl" in get_unmet_metrics(expect_refusal(model))


def test_model_with_state_outside_its_cache_is_refused():
    model = tiny.build_model("recurrent_gemma", **GATED, lru_width=64)
    error = expect_refusal(model)
    assert type(model).__name__ in str(error) and error.checks == []


def test_cold_path_equals_the_stock_model_on_each_row():
    model, prefix, suffixes = tiny.build_model(), make_tokens(20), make_tokens(3, 4)
    expected = [model(torch.cat([prefix, suffix])[None]).logits[0, 20:] for suffix in suffixes]
    torch.testing.assert_close(run_cold_path(model, prefix, suffixes), torch.stack(expected))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma3_text", "bamba", "falcon_h1"])
def test_suffixes_share_the_prefixs_keys_and_leave_them_unchanged(kind, monkeypatch):
    layers = {"layer_types": ["sliding_attention", "full_attention"] * 2} if kind == "gemma3_text" else {}
    model, prefix, suffixes = tiny.build_model(kind, **RECURRENT.get(kind, layers)), make_tokens(40), make_tokens(7, 4)
    prefill = Prefill(model, prefix)
    monkeypatch.setattr(paths, "BATCH_TOKENS", 20)
    shared = prefill._run_burst(suffixes, share=True)
    torch.testing.assert_close(shared, run_cold_path(model, prefix, suffixes), atol=1e-4, rtol=0)
    assert torch.equal(shared, prefill.compute_logits(suffixes)) and model.config._attn_implementation == "sdpa"


def test_model_that_transforms_cached_keys_falls_back_to_copies():
    model, prefix, suffixes = tiny.build_model("diffllama", **GATED), make_tokens(20), make_tokens(3, 4)
    with pytest.raises(shared_prefix.UnshareableCache):
        Prefill(model, prefix)._run_burst(suffixes, share=True)
    torch.testing.assert_close(warm_path(model, prefix, suffixes), run_cold_path(model, prefix, suffixes))


@pytest.mark.parametrize(("prefix", "suffix"), [(1, 1), (1, 3), (9, 1)])
@pytest.mark.parametrize("kind", ["llama", "bamba"])
def test_shortest_inputs_pass(kind, prefix, suffix):
    assert check_parity(tiny.build_model(kind), prefixes=[prefix], suffix=suffix, bursts=[1]).timings


def test_kv_grows_with_the_prefix_and_the_recurrent_state_doesnt():
    model = tiny.build_model("bamba")
    result = check_parity(model, **SMALL | {"prefixes": [16, 64]})
    short, long = result.cache
    assert (short.kv_bytes, long.kv_bytes) == (16 * 256, 64 * 256)  # One layer, 2 x 2 heads of 16 floats.
    assert short.recurrent_bytes == long.recurrent_bytes > 0
    before, at = (Prefill(model, make_tokens(result.crossover - offset)).size for offset in (1, 0))
    assert before.kv_bytes < short.recurrent_bytes <= at.kv_bytes


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_cache_with_one_kind_of_state_has_no_crossover(kind):
    result = check_parity(tiny.build_model(kind), **SMALL)
    assert result.crossover is None and 0 in (result.cache[0].kv_bytes, result.cache[0].recurrent_bytes)


def continue_from_cache(model, prefix, suffixes, **options):
    cache = model(prefix[None], use_cache=True).cache
    return torch.cat([model(row[None], cache=copy.deepcopy(cache), **options).logits for row in suffixes])


def test_custom_path_is_checked_and_timed():
    result = check_parity(tiny.build_model(), continue_from_cache, **SMALL | {"bursts": [1, 9]})
    one, nine = result.timings
    assert 0 < one.cold_seconds < nine.cold_seconds and nine.speedup > 0 and result.cache == []


def test_prefix_tree_passes_in_float32_and_is_refused_in_bfloat16():
    model = tiny.build_model()
    exact, rounded = (
        partial(run_prefix_tree, ModelRunner(create_adapter(model), dtype)) for dtype in (torch.float32, torch.bfloat16)
    )
    assert check_parity(model, exact, **SMALL).timings and "kl" in get_unmet_metrics(expect_refusal(model, rounded))


def test_each_suffix_takes_the_cold_path_once_and_all_are_distinct(monkeypatch):
    seen = []

    def record_suffixes(model, prefix, suffixes):
        seen.extend(map(tuple, suffixes.tolist()) if len(prefix) else ())
        return run_cold_path(model, prefix, suffixes)

    monkeypatch.setattr(gate, "run_cold_path", record_suffixes)
    check_parity(tiny.build_model(), prefixes=[10], bursts=[50, 1, 20], suffix=1)
    assert len(seen) == len(set(seen)) == 50


def test_top_left_causal_mask_is_refused():
    def use_top_left_mask(model, prefix, suffixes):
        mask = torch.ones(suffixes.shape[1], len(prefix) + suffixes.shape[1], dtype=torch.bool).tril()
        return continue_from_cache(model, prefix, suffixes, attention_mask=mask[None, None])

    assert get_unmet_metrics(expect_refusal(tiny.build_model(), use_top_left_mask)) == {
        "max_logit_error",
        "kl",
        "top1_agreement",
    }


def test_path_that_ignores_the_prefix_is_refused():
    assert "kl" in get_unmet_metrics(
        expect_refusal(tiny.build_model(), lambda model, _, suffixes: model(suffixes).logits)
    )


def test_positions_that_restart_at_zero_are_refused():
    assert "kl" in get_unmet_metrics(expect_refusal(tiny.build_model("bamba"), continue_from_cache))


def make_faulty_path(change, burst=8):
    def path(model, prefix, suffixes):
        logits = warm_path(model, prefix, suffixes)
        if len(suffixes) == burst:
            change(logits[-1, 1])
        return logits

    return path


@pytest.mark.parametrize(
    ("change", "limits"),
    [
        (lambda logits: logits.add_(0.03), {"max_logit_error"}),
        (lambda logits: logits[::2].add_(0.015), {"kl"}),
        (lambda logits: logits[:1].fill_(torch.nan), {"kl", "max_logit_error", "top1_agreement"}),
    ],
)
def test_each_limit_refuses_a_fault_at_one_early_position(change, limits):
    assert get_unmet_metrics(expect_refusal(tiny.build_model(), make_faulty_path(change))) == limits


def test_different_top1_token_is_refused_however_small_the_error():
    model = tiny.build_model(tie_word_embeddings=False)
    model.lm_head.weight[1::2] = model.lm_head.weight[:-1:2] if model.vocab_size % 2 else model.lm_head.weight[::2]
    assert get_unmet_metrics(expect_refusal(model, make_faulty_path(lambda logits: logits[1::2].add_(1e-4)))) == {
        "top1_agreement"
    }


def test_fault_in_only_a_timed_burst_is_refused():
    assert (
        expect_refusal(tiny.build_model(), make_faulty_path(lambda logits: logits.add_(1), 12), bursts=[12])
        .checks[-1]
        .burst
        == 12
    )


def build_model_without_attention():
    model = tiny.build_model()
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    return model


def test_control_refuses_a_model_that_ignores_the_prefix():
    assert get_unmet_metrics(expect_refusal(build_model_without_attention())) == {"prefix_effect"}


def test_gate_computes_in_float32_and_restores_the_model():
    model = tiny.build_model("gpt2").bfloat16().train()
    assert check_parity(model, **SMALL).checks[0].max_logit_error < 1e-4
    assert model.dtype == torch.bfloat16 and model.training


def test_default_prefixes_are_truncated_to_the_context():
    assert [timing.prefix for timing in check_parity(tiny.build_model("gpt2"), bursts=[1]).timings] == [128, 224]


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"prefixes": [252]}, "256"),
        ({"prefixes": []}, "prefixes"),
        ({"bursts": 8}, "bursts"),
        ({"suffix": 0}, "suffix"),
        ({"bursts": [1000]}, "1,000"),
        ({"path": lambda model, prefix, suffixes: warm_path(model, prefix, suffixes)[:, -1]}, r"\[8, 5, "),
    ],
)
def test_invalid_argument_is_reported(workload, message):
    with pytest.raises(ledger.UsageError, match=message):
        check_parity(tiny.build_model(), **SMALL | workload)


def run_command(directory, *options):
    return CliRunner().invoke(
        parity, [str(directory), "--prefixes", "16,32", "--bursts", "2", "--suffix", "4", *options]
    )


def test_command_reports_timings_for_a_tracked_hybrid(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path, "bamba", torch.bfloat16))
    result = json.loads(run_command(tmp_path, "--json").stdout)
    assert result["passed"] and [timing["prefix"] for timing in result["timings"]] == [16, 32] and result["crossover"]
    assert "speed-up" in run_command(tmp_path, "--rev", "0").stdout and repository.verify().ok


def test_command_exits_1_with_no_timing_on_refusal(tmp_path):
    build_model_without_attention().save_pretrained(tmp_path)
    as_json, as_text = run_command(tmp_path, "--json"), run_command(tmp_path)
    assert as_json.exit_code == as_text.exit_code == 1
    assert json.loads(as_json.stdout)["passed"] is False and "timings" not in json.loads(as_json.stdout)
    assert "Refused" in as_text.stdout and not re.search(r"\d s\b|speed|\d\d:\d\d|/s", as_text.output)
