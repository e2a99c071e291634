import pytest
import torch

import ledger
import scanner
import surgery
from tests import tiny

TOKENS = torch.randint(2, 400, (3, 12), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_saliency_equals_the_norm_of_the_stock_modules_output_for_one_expert(model_type):
    model, calls = tiny.build_model(model_type), []
    module = model.model.layers[2].mlp.experts
    with module.register_forward_pre_hook(lambda _, args: calls.append(args)):
        model(TOKENS)
    [(states, indices, weights)] = calls
    rows = [row for row in scanner.experts(model, TOKENS).rows if row.layer == 2]
    for expert, row in enumerate(rows):
        is_selected = indices == expert
        norms = module(states, indices, weights * is_selected).norm(dim=-1)[is_selected.any(-1)]
        assert (row.expert, row.tokens, row.share) == (expert, len(norms), len(norms) / indices.numel())
        expected = float(norms.mean()), float(weights[is_selected].mean())
        assert (row.saliency, row.weight) == pytest.approx(expected, rel=1e-4)
    assert len(rows) == 4


def test_masked_tokens_are_left_out_and_an_unused_expert_has_zero_saliency():
    model = tiny.build_model("mixtral")
    masked = scanner.experts(model, TOKENS[:1], mask=torch.arange(12)[None] < 1).rows
    expected = scanner.experts(model, TOKENS[:1, :1]).rows
    assert [row.saliency for row in masked] == pytest.approx([row.saliency for row in expected], rel=1e-4)
    assert [row.saliency for row in masked if not row.tokens] == [0] * 8
    with pytest.raises(ledger.UsageError, match="layer 0"):
        scanner.experts(model, TOKENS, mask=torch.zeros_like(TOKENS))


def test_a_dense_model_is_refused():
    with pytest.raises(surgery.Unsupported, match="Llama"):
        scanner.experts(tiny.build_model(), TOKENS)
