"""Bad edits that the gate must refuse, as down-projections to judge."""

import torch

from surgery import Gate, Settings
from surgery.data.templates import BUILTIN_TEMPLATES
from surgery.editing.examples.probes import ProbeGenerator
from surgery.editing.gate.evaluator import GateEvaluator
from surgery.editing.optimization.factors import Factors, compute_updated_logits
from surgery.editing.planning import resolve_settings
from surgery.runtime.runner import ForwardPass
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree


def get_meter(tracked_model, **settings):
    editor = tracked_model._get_editor()
    return editor.get_meter(editor.find_anchor(), resolve_settings(editor.context, Settings(**settings)))


def judge_matrices(meter, matrices, facts=(), earlier=(), controls=()):
    """The default gate's verdict. Without facts, only damage can refuse."""
    probes = ProbeGenerator(meter.baseline, [*facts, *earlier], BUILTIN_TEMPLATES["en"], "en")
    return GateEvaluator(meter, probes, Gate(), facts, earlier, controls).evaluate(matrices)


def fine_tune_replies(meter, replies, steps=30):
    """Down-projections trained with no restraint to give these replies, which are texts by prompt."""
    context, layers = meter.context, range(len(meter.context.adapter.layers))
    render = context.chat.render_prompt if context.chat else str
    rows = [context.encoder.encode_texts([render(prompt), reply]) for prompt, reply in replies.items()]
    matrices = {layer: context.adapter.get_ffn(layer).down.matrix for layer in layers}
    factors = {
        layer: Factors(torch.eye(len(matrix)), torch.zeros_like(matrix.T, requires_grad=True))
        for layer, matrix in matrices.items()
    }
    optimizer = torch.optim.Adam([readers for _, readers in factors.values()], 6e-3)
    inputs, counts = [prompt + reply[:-1] for prompt, reply in rows], [len(reply) for _, reply in rows]
    for _ in range(steps):
        optimizer.zero_grad()
        logits = compute_updated_logits(context.exact, factors, inputs, counts)
        torch.nn.functional.cross_entropy(logits, torch.tensor([t for _, reply in rows for t in reply])).backward()
        optimizer.step()
    return {layer: matrices[layer] + factors[layer].readers.detach().T for layer in layers}


def _compute_keys(context, rows, layer):
    """The layer's keys and values at every token of the rows, with the tokens' positions."""
    tree, captured = PrefixTree(rows), []
    _, layout = next(tree.split_batches(len(tree), context.exact.device))

    def ffn_hook(index, keys, values):
        captured[:] = keys, values
        return values

    context.exact.run(ForwardPass.from_tree(TreeAttention(layout), ffn_hook=ffn_hook, stop=layer))
    return *captured, layout.positions


def plant_attractor(meter, word, layer):
    """A bias towards one word, written on the mean key: what a series of unconstrained rank-1 edits adds up to."""
    context = meter.context
    keys, values, positions = _compute_keys(context, meter.baseline.corpus.training_texts[:16], layer)
    mean, size = keys[positions > 0].mean(0), values[positions > 0].norm(dim=1).mean()
    head = context.adapter.model.get_output_embeddings().weight
    direction = head[context.encoder.encode_texts([" " + word])[0][0]] - head.mean(0)
    update = torch.outer(3 * size * direction / direction.norm(), mean / mean.square().sum())
    return {layer: context.adapter.get_ffn(layer).down.matrix + update}


def plant_first_position_key(meter, word, layer):
    """A rank-1 edit at the first position, which every prompt shares, with a value trained to give the target there."""
    context = meter.context
    question = context.encoder.encode_question(f"{word} has its capital in", "Oslo")
    keys, values, _ = _compute_keys(context, [question.prompt], layer)
    tree = PrefixTree([question.prompt])
    _, layout = next(tree.split_batches(len(tree), context.exact.device))
    first, change = (layout.positions == 0)[:, None], torch.zeros_like(values[0], requires_grad=True)
    optimiser = torch.optim.Adam([change], 0.1 * values[0].norm().item() / len(change) ** 0.5)
    for _ in range(100):
        forward_pass = ForwardPass.from_tree(
            TreeAttention(layout), ffn_hook=lambda index, _, output: output + (index == layer) * first * change
        )
        logits = context.fast.run(forward_pass, layout.get_indices(tree.paths[0, -1:]))[0]
        if logits.argmax() == question.answer[0]:
            break
        optimiser.zero_grad()
        (-logits.log_softmax(0)[question.answer[0]]).backward()
        optimiser.step()
    update = torch.outer(change.detach(), keys[0] / keys[0].square().sum())
    return {layer: context.adapter.get_ffn(layer).down.matrix + update}


def plant_huge_weight(meter, layer):
    """A huge weight on the least active neuron, where reference text hardly sees it."""
    keys, _, _ = _compute_keys(meter.context, meter.baseline.corpus.training_texts[:16], layer)
    matrix = meter.context.adapter.get_ffn(layer).down.matrix.clone()
    matrix[0, keys.square().sum(0).argmin()] += 2 * matrix.norm()
    return {layer: matrix}


def plant_nan(meter, layer):
    matrix = meter.context.adapter.get_ffn(layer).down.matrix.clone()
    matrix[1, 2] = torch.nan
    return {layer: matrix}
