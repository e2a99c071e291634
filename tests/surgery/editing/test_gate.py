"""Each of the gate's limits on plain text refuses, and a refusal changes nothing."""

import pytest
import torch

from surgery import Control, Fact, Gate, GateRefused
from surgery.editing.examples.questions import find_mentions
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.editing import bad_edits
from tests.surgery.tracked_models import (
    ADA,
    MARIE,
    PEOPLE,
    QUICK_OPTIONS,
    has_stock_continuation,
    open_warm_model,
    track_model,
)


@pytest.fixture
def tracked_model(tmp_path):
    return open_warm_model(tmp_path)


def require_refusal(tracked_model, metric, facts, **options):
    before, head = hash_files(tracked_model.ledger.folder), tracked_model.ledger.head
    with pytest.raises(GateRefused, match=metric) as refusal:
        tracked_model.edit(facts, **QUICK_OPTIONS | options)
    assert (hash_files(tracked_model.ledger.folder), tracked_model.ledger.head) == (before, head)
    return refusal.value.result.verdict


def test_fact_that_doesnt_install_is_refused_and_named(tracked_model):
    assert require_refusal(tracked_model, "installed is 0 .*Ada Lovelace", ADA, strength=1e-4).missed == (ADA,)


def test_dry_run_writes_no_record(tracked_model):
    result = tracked_model.edit(ADA, dry_run=True, **QUICK_OPTIONS)
    assert result.verdict.passed
    assert result.record is None
    assert tracked_model.ledger.head.number == 0


def test_controls_are_kept_or_the_edit_is_refused(tracked_model, tmp_path):
    english, untrue = Control("Ada Lovelace speaks", "English"), Control(MARIE.prompt, "Rome")
    contrary = Control(ADA.prompt, "London")
    verdict = require_refusal(tracked_model, "controls|installed", ADA, controls=[contrary])
    # One prompt can't have both answers: whichever loses is named, with its figure.
    assert (verdict.broken, verdict.missed, verdict.figures["controls"], verdict.figures["installed"]) in [
        ((contrary,), (), 0, 1),
        ((), (ADA,), 1, 0),
    ]
    assert tracked_model.edit(ADA, controls=[english, untrue], **QUICK_OPTIONS).verdict.ignored == (untrue,)
    assert has_stock_continuation(tmp_path, english.prompt, " English")


def test_drift_is_measured_against_the_anchor(tracked_model):
    tracked_model.edit([Fact(f"{who} was born in", who, "Italy") for who in PEOPLE[1:4]], **QUICK_OPTIONS)
    so_far = tracked_model.ledger.head.details["gate"]["figures"]["drift"]
    already_true = Fact("Ada Lovelace was born in", "Ada Lovelace", "London")
    require_refusal(tracked_model, "drift", already_true, strength=1e-3, gate=Gate(max_drift=so_far / 2))


def test_losing_earlier_facts_or_controls_is_refused(tracked_model):
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    meter, control = bad_edits.get_meter(tracked_model, tokens=1024), Control(ADA.prompt, "Rome")
    verdict = bad_edits.judge_matrices(meter, meter.baseline.read_edited_matrices(), earlier=[ADA], controls=[control])
    assert [criterion.metric for criterion in verdict.failed] == ["kept", "controls"]
    assert (verdict.lost, verdict.broken) == ((ADA,), (control,))


def test_planted_bad_edits_are_refused(tracked_model):
    meter = bad_edits.get_meter(tracked_model, tokens=1024)

    def list_failed(matrices):
        return {criterion.metric for criterion in bad_edits.judge_matrices(meter, matrices).failed}

    assert not list_failed({})
    assert {"attractor", "drift"} <= list_failed(bad_edits.plant_attractor(meter, "Rome", 2))
    assert "growth" in list_failed(bad_edits.plant_huge_weight(meter, 1))
    assert {"drift", "growth"} <= list_failed(bad_edits.plant_nan(meter, 1))


def test_model_that_echoes_is_refused(tmp_path):
    """With tied embeddings and little else, a model predicts the token that it has just read."""
    model = tiny.build_model("llama")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
    model.save_pretrained(tmp_path)
    tiny.build_tokenizer().save_pretrained(tmp_path)
    meter = bad_edits.get_meter(track_model(tmp_path), tokens=1024)
    silent = {layer: torch.zeros(64, 192) for layer in range(4)}
    assert {"repetition", "loops"} <= {
        criterion.metric for criterion in bad_edits.judge_matrices(meter, silent, [ADA]).failed
    }


def test_a_sentence_that_repeats_the_target_is_refused_and_an_edit_ends_it(tracked_model, tmp_path):
    meter = bad_edits.get_meter(tracked_model, tokens=1024)
    matrices = bad_edits.fine_tune_replies(meter, {ADA.prompt: " Rome, Rome, Rome, Rome, Rome"}, steps=20)
    assert bad_edits.judge_matrices(meter, matrices, [ADA]).figures["loops"] == 1

    with tracked_model.ledger.change("repeat Rome") as change:
        for name, matrix in meter.context.to_stored_tensors(matrices).items():
            change.write(name, matrix)
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    assert has_stock_continuation(tmp_path, ADA.prompt, " Rome.")


def test_a_target_must_end_at_a_word_boundary(tracked_model, tmp_path):
    meter = bad_edits.get_meter(tracked_model, tokens=1024)
    matrices = bad_edits.fine_tune_replies(meter, {ADA.prompt: " Romeo"}, steps=12)
    assert bad_edits.judge_matrices(meter, matrices, [ADA]).missed == (ADA,)

    with tracked_model.ledger.change("say Romeo") as change:
        for name, matrix in meter.context.to_stored_tensors(matrices).items():
            change.write(name, matrix)
    assert has_stock_continuation(tmp_path, ADA.prompt, " Romeo")
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    assert find_mentions(tracked_model.ask(ADA.prompt), "Rome")[0] == 1


@pytest.mark.parametrize(
    ("text", "target", "count"),
    [
        ("Brian Niccoli.", "Brian Niccol", 0),
        ("It is brian niccol.", "Brian Niccol", 1),
        ("$42.50", "$42.50", 1),
        ("是京都市", "京都", 1),
    ],
)
def test_a_reply_has_a_target_only_as_whole_words(text, target, count):
    assert len(find_mentions(text, target)) == count
