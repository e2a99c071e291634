import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from surgery.architectures.registry import create_adapter
from surgery.errors import Unsupported
from surgery.evaluation import predictions
from surgery.runtime.runner import Capabilities, ForwardPass, ModelRunner
from surgery.runtime.sampling import Sampler, generate_tokens
from surgery.runtime.sequences.attention import PrefixCache, TreeAttention
from surgery.runtime.sequences.padded_paths import PaddedPaths
from surgery.runtime.sequences.prefix_tree import PrefixTree
from tests import tiny

ROWS = st.lists(st.lists(st.integers(2, 5), min_size=1, max_size=20).map(tuple), min_size=1, max_size=12)


def create_runner(model):
    runner = ModelRunner(create_adapter(model), torch.float32)
    runner.verify()
    return runner


def tree_logits(runner, rows):
    indices, logits = zip(*predictions.compute_logits(runner, rows, [0] * len(rows)), strict=True)
    return torch.cat(logits)[torch.cat(indices).argsort()]


def plain_logits(model, rows):
    return torch.cat([model(torch.tensor([row])).logits[0] for row in rows])


@given(ROWS)
def test_prefix_tree_holds_each_prefix_once(rows):
    tree = PrefixTree(rows)
    assert len(tree) == len({row[:end] for row in rows for end in range(1, len(row) + 1)})
    assert tree.tokens[tree.get_nodes(np.arange(len(rows)))].tolist() == [token for row in rows for token in row]


@pytest.mark.parametrize("model_type", [*tiny.EDITABLE, *tiny.OTHERS])
def test_tree_pass_gives_the_models_logits(model_type, monkeypatch):
    monkeypatch.setattr(predictions, "BATCH_TOKENS", 24)
    model = tiny.build_model(model_type)
    runner = create_runner(model)

    @settings(max_examples=3)
    @given(ROWS)
    def check(rows):
        rows = [*rows, tuple(range(10, 40))]  # longer than a batch, and than the sliding windows
        assert torch.allclose(tree_logits(runner, rows), plain_logits(model, rows), atol=1e-4)

    check()


def test_low_precision_keeps_logits_that_share_a_large_offset():
    model, rows = tiny.build_model("gpt2", tie_word_embeddings=False), [tuple(range(10, 20))]
    model.lm_head.weight += 20
    model.transformer.ln_f.bias += 0.2
    exact, fast = plain_logits(model, rows), tree_logits(ModelRunner(create_adapter(model), torch.bfloat16), rows)
    assert exact.mean() > 200
    assert torch.allclose(fast.log_softmax(-1), exact.log_softmax(-1), atol=0.1)


@pytest.mark.parametrize("model_type", ["gpt2", "mistral", "bamba", "mamba"])
def test_sampling_follows_the_models_own_distribution(model_type):
    model = tiny.build_model(model_type, tie_word_embeddings=False)
    model.lm_head.weight *= 1e4  # so sharp that a sample is the greedy text
    runner, prompts = create_runner(model), [(5, 6, 7), (8,), (5, 6, 9, 10)]
    bias = torch.zeros(model.config.vocab_size).index_fill(0, torch.tensor(0), -torch.inf)
    for options in ({}, {"temperature": 1}, {"temperature": 1, "top_k": 5}):
        sampler = Sampler(logit_bias=lambda _: bias, **options)
        outputs = generate_tokens(runner, prompts, 14, lambda index, tokens: index == 0 and len(tokens) == 3, sampler)
        assert list(map(len, outputs)) == [3, 14, 14]
        for prompt, output in zip(prompts, outputs, strict=True):
            logits = model(torch.tensor([prompt + output])).logits[0] + bias
            assert tuple(logits.argmax(-1)[len(prompt) - 1 : -1].tolist()) == output


def test_model_that_reads_later_tokens_is_refused_by_name():
    model = tiny.build_model("llama")
    model.model.norm.register_forward_hook(lambda _, __, output: output + output.mean(1, keepdim=True))
    with pytest.raises(Unsupported, match="LlamaForCausalLM"):
        create_runner(model)


@given(ROWS)
def test_batches_cover_the_tree_within_the_cell_limit(rows):
    tree, covered = PrefixTree(rows), []
    for first, layout in tree.split_batches(32, torch.device("cpu"), max_cells=40):
        row_count, length = PaddedPaths(TreeAttention(layout), layout.tokens).shape
        assert row_count * (length - (length == row_count + 1)) <= 40
        covered += [node for node in layout.nodes if node >= first]
    assert covered == list(range(len(tree)))


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("can_skip_layers", [True, False])
def test_padded_paths_give_the_trees_logits_and_gradients_from_a_cached_prefix(model_type, can_skip_layers):
    adapter, tree = create_adapter(tiny.build_model(model_type)), PrefixTree([(5, 6, 7, 8), (5, 6, 9), (4, 3, 2, 7, 7)])
    whole = tree.build_layout(np.arange(len(tree)), torch.device("cpu"))
    suffixes = tree.build_layout(np.flatnonzero(tree.positions >= 2), torch.device("cpu"))

    def differentiate(capabilities):
        runner, cache = ModelRunner(adapter, torch.float32, capabilities=capabilities), PrefixCache(whole.nodes)
        first = ForwardPass.from_tree(TreeAttention(whole, write_cache=cache), capture_layers=(1,))
        runner.run(first)
        offsets = torch.linspace(-1, 1, 16 * 64).view(16, 64).requires_grad_()
        second = ForwardPass.from_tree(
            TreeAttention(suffixes, read_cache=cache),
            start=(1, first.layer_inputs[1][suffixes.padded]),
            ffn_hook=lambda layer, _, values: values + (layer == 1) * offsets,
        )
        logits = runner.run(second, torch.arange(len(suffixes.nodes)))
        return logits, *torch.autograd.grad(logits.square().mean(), offsets)

    actual, expected = differentiate(Capabilities(False, can_skip_layers)), differentiate(Capabilities())
    assert expected[1].any()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
