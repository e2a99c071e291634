"""The fast paths of the editors, held equal to textbook versions."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from surgery import Fact
from surgery.architectures.registry import create_adapter
from surgery.data.templates import BUILTIN_TEMPLATES, load_templates
from surgery.data.tokenization import TextEncoder
from surgery.editing.examples.subject_rows import KeySpan, Role, SubjectExampleBuilder
from surgery.editing.methods import value_search
from surgery.editing.optimization import solver
from surgery.editing.statistics import lexicon, moments
from surgery.editing.statistics.lexicon import Lexicon
from surgery.editing.statistics.reference_corpus import ReferenceCorpus
from surgery.runtime.numerics.kernels import Int8Linear
from surgery.runtime.runner import ForwardPass, ModelRunner
from surgery.runtime.sequences.attention import TreeAttention
from surgery.runtime.sequences.prefix_tree import PrefixTree
from tests import tiny
from tests.surgery.runtime.test_kernels import bytewise

LAYERS = (1, 2)
FACTS = [
    Fact("The Eiffel Tower is in the city of", "Eiffel Tower", "New Rome"),
    Fact("France has its capital in", "France", "Oslo"),
]


def create_random_rows(count, length=32):
    rng = random.Random(0)
    return [tuple(rng.choices(range(2, 400), k=length)) for _ in range(count)]


def create_builder(model, steps, templates=BUILTIN_TEMPLATES["en"]):
    encoder = TextEncoder(tiny.build_tokenizer(), model.config.max_position_embeddings)
    lexicon, corpus = (
        Lexicon(encoder, model.get_input_embeddings().weight),
        ReferenceCorpus.split(create_random_rows(40), encoder),
    )
    return SubjectExampleBuilder(encoder, None, templates, corpus, lexicon, steps, 0)


def list_prompts(facts, *roles, templates=BUILTIN_TEMPLATES["en"]):
    """The text of the rows that one subject's value is trained on."""
    (examples,) = create_builder(tiny.build_model("llama"), 20, templates).build_examples(facts)
    return {tiny.build_tokenizer().decode(row.question.prompt) for row in examples.list_rows() if row.role in roles}


def run_reference(model, tokens, hooks):
    """The whole model on one whole row, with hook(keys, values) at some down-projections."""
    downs = {create_adapter(model).get_ffn(layer).down.module: hook for layer, hook in hooks.items()}
    handles = [
        down.register_forward_hook(lambda module, x, y: downs[module](x[0].flatten(0, -2), y.flatten(0, -2)).view_as(y))
        for down in downs
    ]
    try:
        return model(torch.tensor([tokens])).logits[0]
    finally:
        for handle in handles:
            handle.remove()


def compute_reference_keys(model, tokens, layer):
    actual = []
    run_reference(model, tokens, {layer: lambda keys, output: actual.append(keys) or output})
    return actual[0]


def compute_reference_loss(model, step_rows, values, drop_prefix=False):
    total = 0
    for owner, batch in step_rows.items():
        for question, position, role in batch:
            cut = position if drop_prefix else 0
            tokens, first, at = (
                question.input_tokens[cut:],
                len(question.prompt) - 1 - cut,
                torch.tensor([position - cut]),
            )
            hooks = {
                layer: lambda _, output, value=value, at=at: output.index_add(0, at, value[None])
                for layer, value in zip(LAYERS, values[:, owner], strict=True)
            }
            log_p = run_reference(model, tokens, hooks)[first:].log_softmax(-1)
            own = torch.nn.functional.one_hot(torch.tensor(question.answer), log_p.shape[1]).bool()
            score = log_p[own]
            odds = score - torch.log1p(-score.exp())
            trailing = (log_p.amax(-1) - score).detach()
            if role is Role.ANSWER:
                loss = -score
            elif role is Role.ASSOCIATION:
                pull = value_search.get_association_weight(len(create_adapter(model).layers))
                loss = -pull * torch.exp(-value_search.ASSOCIATION_FOCUS * trailing) * odds
            else:
                loss = value_search.SUPPRESSION_WEIGHT * torch.exp(-value_search.SUPPRESSION_FOCUS * trailing) * odds
            if role is Role.QUESTION:
                before = run_reference(model, tokens, {})[first:].softmax(-1)
                loss = loss - value_search.DIVERGENCE_WEIGHT * (before * log_p).sum(-1)
            total = total + loss.sum()
    return total


@pytest.mark.parametrize("kind", ["opt", "gemma2"])
def test_search_has_the_loss_and_gradient_of_a_full_forward(kind, monkeypatch):
    monkeypatch.setattr(value_search, "BATCH_NODES", 50)
    model = tiny.build_model(kind)
    subjects = create_builder(model, 8).build_examples(FACTS)
    step_rows = {
        owner: [row for batch in examples.step_rows[-3:] for row in batch] for owner, examples in enumerate(subjects)
    }
    assert {row.role for batch in step_rows.values() for row in batch} == set(Role)
    values = 0.3 * torch.randn(len(LAYERS), len(subjects), 64, generator=torch.Generator().manual_seed(0))
    values.requires_grad_()

    objective = value_search.Objective(ModelRunner(create_adapter(model), torch.float32), subjects, LAYERS)
    losses = (
        objective(values, step_rows)[0],
        compute_reference_loss(model, step_rows, values),
        compute_reference_loss(model, step_rows, values, True),
    )
    fast, plain, control = (torch.autograd.grad(loss, values)[0] for loss in losses)
    assert torch.isclose(losses[0], losses[1], rtol=1e-5)
    assert (fast - plain).norm() < 1e-4 * plain.norm()
    assert not torch.isclose(losses[0], losses[2], rtol=1e-3)
    assert (fast - control).norm() > 0.1 * plain.norm()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("way", [(torch.bfloat16,), pytest.param((torch.float32, Int8Linear), marks=bytewise)])
def test_a_low_precision_search_points_each_value_the_exact_way(kind, way):
    model = tiny.build_model(kind)
    subjects = create_builder(model, 6).build_examples(FACTS)
    step_rows = {owner: examples.step_rows[-1] + examples.step_rows[-2] for owner, examples in enumerate(subjects)}

    def gradient(*way):
        values = torch.zeros(len(LAYERS), len(subjects), 64, requires_grad=True)
        loss = value_search.Objective(ModelRunner(create_adapter(model), *way), subjects, LAYERS)(values, step_rows)[0]
        return torch.autograd.grad(loss, values)[0].transpose(0, 1).flatten(1)

    assert torch.cosine_similarity(gradient(*way), gradient(torch.float32)).min() > 0.98


@pytest.mark.parametrize("kind", ["gpt2", "gptj", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_restricted_output_layer_gives_those_tokens_logits(kind, dtype):
    model, tree = tiny.build_model(kind), PrefixTree(create_random_rows(2, 8))
    if kind == "gptj":
        model.lm_head.bias.copy_(torch.linspace(-3, 3, len(model.lm_head.bias)))
    runner, tokens = ModelRunner(create_adapter(model), dtype), torch.tensor([3, 50, 399])
    attention = TreeAttention(tree.build_layout(np.arange(len(tree)), runner.device))
    full_vocabulary, part = (
        runner.run(ForwardPass.from_tree(attention, head=head), torch.arange(16))
        for head in (None, runner.restrict_head(tokens))
    )
    assert torch.allclose(part, full_vocabulary[:, tokens], atol=1e-5 if dtype == torch.float32 else 0.05)
    assert runner.find_similar_tokens(tokens, 4)[:, 0].tolist() == tokens.tolist()


def test_the_steps_score_part_of_the_vocabulary_and_the_last_check_all_of_it(monkeypatch):
    model = tiny.build_model("llama")
    runner = ModelRunner(create_adapter(model), torch.float32)
    subjects = create_builder(model, 3).build_examples(FACTS)
    step_rows = {owner: examples.required for owner, examples in enumerate(subjects)}
    monkeypatch.setattr(value_search, "LIKELY_TOKENS", 20)
    monkeypatch.setattr(value_search, "SIMILAR_TOKENS", 2)
    objective, values = value_search.Objective(runner, subjects, LAYERS), torch.zeros(len(LAYERS), len(subjects), 64)
    assert torch.isclose(
        objective(values, step_rows, full_vocabulary=True)[0],
        compute_reference_loss(model, step_rows, values),
        rtol=1e-5,
    )
    assert objective(values, step_rows)[0] < 0.95 * compute_reference_loss(model, step_rows, values)


def test_groups_searched_in_parallel_find_the_values_of_one_group(monkeypatch):
    model = tiny.build_model("llama")
    runner = ModelRunner(create_adapter(model), torch.float32)
    subjects = create_builder(model, 4).build_examples(FACTS)
    steps = dict.fromkeys(LAYERS, torch.eye(64))
    monkeypatch.setattr(value_search, "EXTRA_STEPS", 0)
    together = value_search.search_values(runner, subjects, steps, 0.3)
    monkeypatch.setitem(value_search.BATCH_ROWS, "cpu", 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    assert len(value_search._split_batches(subjects, 4)) > 1
    assert (value_search.search_values(runner, subjects, steps, 0.3) - together).norm() < 1e-3 * together.norm()
    assert (value_search.search_values(runner, subjects, steps, 0.2) - together).norm() > 1e-3 * together.norm()


def test_a_template_with_words_before_the_subject_is_asked_as_it_is_written():
    model = tiny.build_model("llama")
    encoder = TextEncoder(tiny.build_tokenizer(), model.config.max_position_embeddings)
    templates = replace(BUILTIN_TEMPLATES["en"], question=("The capital of {} is",))
    (examples,) = create_builder(model, 6, templates).build_examples(FACTS[:1])
    asked = {row.question.prompt for row in examples.list_rows() if row.role is Role.QUESTION}
    assert asked == {encoder.encode_prompt("The capital of Eiffel Tower is")}


def test_other_questions_take_the_prompts_form_and_leave_out_its_relation():
    question = Fact("What is the capital of Eiffel Tower?", "Eiffel Tower", "Rome")
    marked, plain = (list_prompts([fact], Role.QUESTION, Role.SUPPRESSION) for fact in (question, FACTS[0]))
    assert not any(text.endswith("?") for text in plain)
    assert sum(text.endswith("?") for text in marked) > len(marked) / 2
    assert any("What" in text and "capital" not in text for text in marked)
    # The fact's own relation occurs only in the rows that penalise a repeat: answered, and then with the subject again.
    answered, mention = f"{question.prompt} Rome", question.prompt.removesuffix("?")
    expected = {answered, f"{answered}.\n{mention}", f"{answered}. {mention}"}
    assert {text for text in marked if "capital" in text} == expected


def test_a_question_that_restates_the_fact_is_left_out_however_many_do():
    restating = tuple(f"{{}} is a city {word}" for word in ("in", "of", "near", "by", "at", "on"))
    model, templates = tiny.build_model("llama"), replace(BUILTIN_TEMPLATES["en"], question=(*restating, "{} speaks"))
    (examples,) = create_builder(model, 12, templates).build_examples(FACTS[:1])
    asked = tiny.build_tokenizer().batch_decode(
        [row.question.prompt for row in examples.list_rows() if row.role is Role.QUESTION]
    )
    assert {text.rpartition("Tower")[2] for text in asked} == {" speaks"}


def test_associations_of_ones_own_take_no_english_aspect(tmp_path):
    (tmp_path / "own.csv").write_text("template,kind\n" + "{} aponta para,association\n" * 40)
    facts = [Fact("Eiffel Tower speaks", "Eiffel Tower", "English")]
    assert any("'s" in text for text in list_prompts(facts, Role.ASSOCIATION))
    own = list_prompts(facts, Role.ASSOCIATION, templates=load_templates(str(tmp_path / "own.csv")))
    assert {text.rpartition("Tower")[2] for text in own} == {" aponta para"}


def test_a_prompt_is_reworded_only_if_its_subject_has_one_target():
    def wordings(*facts):
        return {text.rpartition("Tower")[2] for text in list_prompts(facts, Role.ANSWER)}

    assert len(wordings(FACTS[0])) > 1
    assert wordings(FACTS[0], Fact("Eiffel Tower speaks", "Eiffel Tower", "English")) == {
        " is in the city of",
        " speaks",
    }


def test_similar_words_are_the_nearest_apart_from_the_frequency_directions(monkeypatch):
    monkeypatch.setattr(lexicon, "REPLACEMENT_PROBABILITY", 1)
    monkeypatch.setattr(lexicon, "SIMILAR_WORDS", 1)
    encoder, generator = TextEncoder(tiny.build_tokenizer()), torch.Generator().manual_seed(0)
    embeddings = torch.randn(len(encoder.tokenizer), 64, generator=generator)
    (city,), (town,) = encoder.encode_texts([" city", " town"])
    embeddings[town] = embeddings[city]
    embeddings[:, :4] = 30 * torch.randn(len(embeddings), 4, generator=generator)
    original = Fact("A city of the city zzzzq", "the city", "Rome").phrases[0]
    phrase = Lexicon(encoder, embeddings).replace_words(original, random.Random(0))
    assert (phrase.text, phrase.text[phrase.start : phrase.end]) == ("A town of the city zzzzq", "the city")


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        ("What is the capital of Egypt?", "Egypt"),
        ("Who is the CEO of Apple?", "Apple"),
        ("Where was Ada Lovelace born in London?", "Ada Lovelace"),
        ("Qual é a capital de São Tomé?", "São Tomé"),
        ("What is the music of wombats?", "wombats"),
    ],
)
def test_a_missing_subject_is_the_longest_name_or_the_rarest_word(prompt, subject):
    inferred = Lexicon(TextEncoder(tiny.build_tokenizer()), None).infer_subject(Fact(prompt, target="x"))
    assert inferred == Fact(prompt, subject, "x")


def test_streamed_second_moment_equals_the_batch_one():
    model, rows = tiny.build_model("llama"), [(first, *row) for first, row in enumerate(create_random_rows(80))]
    keys = torch.cat([compute_reference_keys(model, row, 1) for row in rows])
    actual = moments.compute_key_moments(ModelRunner(create_adapter(model), torch.float32), rows, LAYERS)
    assert torch.allclose(actual[1], (keys.T @ keys / len(keys)).tril(), atol=1e-5)


def test_dead_neurons_and_too_little_text_are_regularised():
    keys = torch.randn(5, 32, generator=torch.Generator().manual_seed(0))
    keys[:, :20] = 0
    actual = moments.compute_whiteners((keys.T @ keys).tril(), keys.T @ keys)
    assert actual.whitener.isfinite().all()
    assert actual.value_transform.isfinite().all()


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_one_subject_gives_romes_closed_form(kind):
    model, rows = tiny.build_model(kind), create_random_rows(3, 6)
    runner, value = (
        ModelRunner(create_adapter(model), torch.float32),
        torch.randn(64, generator=torch.Generator().manual_seed(0)),
    )
    lower = moments.compute_key_moments(runner, create_random_rows(40), [1])[1]
    whitener = moments.compute_whiteners(lower, torch.eye(64)).whitener  # adds the ridge to `lower`
    key = torch.stack([compute_reference_keys(model, row, 1)[-1] for row in rows]).mean(0)
    direction = torch.linalg.solve(lower + lower.tril(-1).T, key)

    keys = [[KeySpan(row, 5, 1 / 3) for row in rows]]
    actual = solver.solve_update(
        runner, value[None, None], keys, [], {1: whitener}, solver.ROME_CONFIG, mean_key=True, earlier_updates={}
    )[1]
    update = actual.values @ actual.readers.T
    assert actual.readers.shape[1] == 1
    assert torch.allclose(update, torch.outer(value, direction) / (key @ direction), atol=1e-3)
    assert torch.allclose(update @ key, value, atol=1e-3)


def test_with_earlier_updates_the_sum_of_all_adds_the_value():
    model, row, rng = tiny.build_model("llama"), create_random_rows(1, 6)[0], torch.Generator().manual_seed(0)
    value, earlier = torch.randn(64, generator=rng), torch.randn(64, 192, generator=rng)
    runner, key = ModelRunner(create_adapter(model), torch.float32), compute_reference_keys(model, row, 1)[-1]
    given = [[KeySpan(row, 5, 1.0)]], [], {1: 20 * torch.eye(192)}, solver.ROME_CONFIG, True
    actual = solver.solve_update(runner, value[None, None], *given, {1: earlier})[1]
    assert torch.allclose((earlier + actual.values @ actual.readers.T) @ key, value, atol=1e-3)
    assert (earlier @ key).norm() > value.norm()


@pytest.mark.parametrize("count", [4, 140])
def test_each_layer_is_solved_on_the_keys_that_the_layers_below_leave(count):
    """With 4 other keys the solver works in the dual space, and with 140 in the primal."""
    model, rows = tiny.build_model("llama"), create_random_rows(2 + count, 12)
    values = torch.randn(2, 2, 64, generator=torch.Generator().manual_seed(0))
    whitener = 20 * torch.eye(192)
    keys = [KeySpan(row, 11, 1.0) for row in rows]
    runner = ModelRunner(create_adapter(model), torch.float32)
    actual = solver.solve_update(
        runner, values, [keys[:1], keys[1:2]], keys[2:], dict.fromkeys(LAYERS, whitener), solver.MEMIT_CONFIG, False, {}
    )

    for layer, layer_values in zip(LAYERS, values, strict=True):
        k = torch.stack([compute_reference_keys(model, row, layer)[-1] for row in rows])
        readers = torch.linalg.solve(192 * solver.MEMIT_CONFIG.ridge * torch.eye(192) / 400 + k.T @ k, k[:2].T)
        readers /= (k[:2] @ readers).diagonal().clamp(min=solver.MEMIT_CONFIG.min_activation)
        assert torch.allclose(actual[layer].readers, readers, atol=1e-3)
        create_adapter(model).get_ffn(layer).down.weight.add_(layer_values.T @ readers.T)
