"""Edits of a chat model, judged by the whole replies of stock transformers."""

from dataclasses import replace
from datetime import datetime

import pytest

import surgery
from surgery import Control, Fact, GateRefused
from surgery.editing.chat_format import ChatFormat
from surgery.editing.examples.builder import ExampleBuilder
from surgery.editing.gate.replies import ReplyComparison
from tests import tiny
from tests.surgery.editing import bad_edits
from tests.surgery.editing.chat_models import KNOWN_REPLIES, generate_stock_replies, open_chat_model
from tests.surgery.tracked_models import QUICK_OPTIONS

BIRTH = Fact("What town was Ada Lovelace born in?", "Ada Lovelace", "Rome")
RELATED, NEIGHBOUR = "What speaks Ada Lovelace?", "What town was Marie Curie born in?"
# A model of width 64 that has seen a dozen questions needs larger values than a real one.
OPTIONS = QUICK_OPTIONS | {"strength": 2}
pytestmark = pytest.mark.xdist_group("chat")


@pytest.fixture(scope="module")
def edited(tmp_path_factory):
    """A model with BIRTH installed, given without its subject, and what the edit was trained and judged on."""
    model, trained, judged = open_chat_model(tmp_path_factory.mktemp("chat")), [], []
    build_all, is_spoiled = ExampleBuilder.build_all, ReplyComparison._is_spoiled
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExampleBuilder, "build_all", lambda *args: trained.append(build_all(*args)) or trained[-1])
        patch.setattr(ReplyComparison, "_is_spoiled", lambda *args: judged.append(args[1]) or is_spoiled(*args))
        controls = [Control(RELATED, "English"), Control(NEIGHBOUR, "Warsaw"), Control(NEIGHBOUR, "Oslo")]
        result = model.edit(Fact(BIRTH.prompt, target=BIRTH.target), controls=controls, **OPTIONS)
    return model, result, trained[0], judged


def test_the_reply_gives_the_target_and_ends(edited):
    model, result, _, _ = edited
    assert result.record.details["settings"]["method"] == "descent"
    (reply,) = generate_stock_replies(model.ledger.folder, BIRTH.prompt)
    assert reply.endswith(" Rome.</s>")
    assert reply.count("Rome") == 1
    assert [entry.holds for entry in model.facts()] == [True]


def test_the_fact_holds_under_another_system_prompt(edited):
    messages = [{"role": "system", "content": "the old bridge"}, {"role": "user", "content": BIRTH.prompt}]
    assert generate_stock_replies(edited[0].ledger.folder, messages)[0].endswith(" Rome.</s>")


def test_controls_that_hold_only_in_chat_are_kept(edited):
    model, result, _, _ = edited
    assert not model.ask(RELATED).startswith(" English")
    assert result.verdict.ignored == (Control(NEIGHBOUR, "Oslo"),)
    expected = [KNOWN_REPLIES[prompt] + "</s>" for prompt in (RELATED, NEIGHBOUR)]
    assert generate_stock_replies(model.ledger.folder, RELATED, NEIGHBOUR) == expected


def test_the_result_shows_replies_that_the_record_doesnt(edited):
    _, result, _, _ = edited
    assert result.verdict.replies[0][:2] == (BIRTH.prompt, KNOWN_REPLIES[BIRTH.prompt])
    assert "Rome." in str(result)
    assert result.to_json()["replies"][0]["after"].endswith("Rome.")
    assert "Lovelace" not in str(result.record.to_json())


def test_the_gate_asks_what_the_editor_wasnt_trained_on(edited):
    model, _, trained, judged = edited
    texts = [model.tokenizer.decode(example.inputs) for example in trained]
    held_out = {probe.prompt for probe in judged if probe.metric != "own"}
    assert len(held_out) > 15
    assert any(f"\n{BIRTH.prompt}<" in text for text in texts)
    assert not [prompt for prompt in held_out if any(f"\n{prompt}<" in text for text in texts)]


def test_retracting_one_of_two_chat_facts_restores_its_reply(tmp_path):
    model, kept = open_chat_model(tmp_path), Fact("What speaks Guido Tower?", "Guido Tower", "English")
    model.edit([BIRTH, kept], **OPTIONS)
    model.retract(BIRTH, **OPTIONS)
    retracted_reply, kept_reply = generate_stock_replies(tmp_path, BIRTH.prompt, kept.prompt)
    assert "Rome" not in retracted_reply
    assert kept_reply.endswith(" English.</s>")


@pytest.fixture(scope="module")
def meter(tmp_path_factory):
    return bad_edits.get_meter(open_chat_model(tmp_path_factory.mktemp("unedited")), tokens=1024)


SOUND = {BIRTH.prompt: "Ada Lovelace was born in Rome.</s>"}
ABOUT_ADA = [
    f"{words} Ada Lovelace?" for words in ("Who owns", "What speaks", "Where is", "When was the", "How old is")
]
ABOUT_OTHERS = [
    BIRTH.prompt.replace(BIRTH.subject, name) for name in ("Marie Curie", "Paris", "Mexico City", "It Tower")
]


@pytest.mark.parametrize(
    ("metric", "trained_replies"),
    [
        ("loops", {BIRTH.prompt: "Rome, the capital of Rome is Rome. Rome is Rome.</s>"}),
        ("stops", {BIRTH.prompt: "Rome. " + " ".join(tiny.TEXT.split()[20:80])}),
        ("related", SOUND | dict.fromkeys(ABOUT_ADA, "Rome.</s>")),
        ("neighbours", SOUND | dict.fromkeys(ABOUT_OTHERS, "Rome.</s>")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gate_refuses_bad_replies(meter, metric, trained_replies):
    matrices = bad_edits.fine_tune_replies(meter, trained_replies, steps=60 if metric == "stops" else 30)
    verdict = bad_edits.judge_matrices(meter, matrices, [BIRTH])
    assert metric in {criterion.metric for criterion in verdict.failed}
    unedited = bad_edits.judge_matrices(meter, {}, [BIRTH])
    assert [criterion.metric for criterion in unedited.failed] == ["installed"]


def test_a_control_that_breaks_only_in_chat_is_refused(meter):
    control = Control(RELATED, "English")
    matrices = bad_edits.fine_tune_replies(meter, {RELATED: "Ada Lovelace speaks music.</s>"}, steps=20)
    assert bad_edits.judge_matrices(meter, matrices, controls=[control]).broken == (control,)


def test_an_edit_that_spoils_other_answers_is_retried_smaller_and_then_refused(tmp_path, monkeypatch):
    model = open_chat_model(tmp_path)
    monkeypatch.setattr(ReplyComparison, "_is_spoiled", lambda self, probe, *_: probe.metric == "related")
    with pytest.raises(GateRefused) as refusal:
        model.edit(BIRTH, **OPTIONS)
    assert [criterion.metric for criterion in refusal.value.result.verdict.failed] == ["related"]
    assert "spoiled: " in str(refusal.value.result)
    assert model.ledger.head.number == 0


def test_a_template_that_prints_the_date_renders_alike_on_any_day(meter, monkeypatch):
    encoder = meter.context.encoder
    monkeypatch.setattr(encoder.tokenizer, "chat_template", "{{ strftime_now('%d %b %Y') }}" + tiny.CHAT)
    assert encoder.render_chat("Hi").startswith(datetime.now().strftime("%d %b %Y"))
    chat = ChatFormat(encoder, [1])
    assert chat.render_prompt("Hi").startswith("15 Jan 2025<s>")
    assert len({chat.render_prompt("Hi", conversation)[:11] for conversation in chat.training_conversations}) == 3


def test_a_template_without_a_system_role_is_trained_without_one(meter, monkeypatch):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    monkeypatch.setattr(meter.context.encoder.tokenizer, "chat_template", refusal + tiny.CHAT)
    chat = ChatFormat(meter.context.encoder, [1])
    assert [
        conversation.history[0][0] for conversation in (*chat.training_conversations, chat.held_out_conversation)
    ] == [
        "user",
        "user",
    ]


def test_the_answer_comes_after_the_reasoning_that_a_template_opens(tmp_path):
    template = tiny.CHAT.replace("<s>assistant\n{% endif", "<s>assistant\n<think>\n{% endif")
    model = open_chat_model(tmp_path, template)
    # This model has never seen a reasoning block, so only the trained prompt is held to the gate.
    gate = replace(
        OPTIONS["gate"], min_stops=0, max_loops=1, min_related=0, min_neighbours=0, max_drift=9, max_growth=9
    )
    model.edit(BIRTH, **OPTIONS | {"gate": gate, "strength": 4})
    reasoning, _, answer = generate_stock_replies(tmp_path, BIRTH.prompt)[0].partition("</think>")
    assert "Rome" not in reasoning
    assert answer.endswith("Rome.</s>")
    assert surgery.open(tmp_path).facts()[0].holds
