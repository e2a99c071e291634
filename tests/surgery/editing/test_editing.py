"""Edits through the Python API, down to the stored files."""

import json
import unicodedata
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import ledger
import surgery
from surgery import Control, Fact, Gate, GateRefused, Unsupported
from surgery.editing import planning, registry
from surgery.editing.gate import evaluator
from surgery.editing.methods import value_search
from surgery.editing.methods.closed_form import convert_controls
from surgery.editing.statistics import reference_corpus
from tests import tiny
from tests.checksums import hash_files
from tests.surgery.tracked_models import (
    ADA,
    GUIDO,
    LENIENT_GATE,
    MARIE,
    QUICK_OPTIONS,
    has_stock_continuation,
    matches_directory,
    open_trained_model,
    open_warm_model,
    track_model,
)


@pytest.fixture
def tracked_model(tmp_path):
    tracked_model = open_warm_model(tmp_path)
    yield tracked_model
    assert matches_directory(tracked_model)


def stock_holds(directory, fact):
    return has_stock_continuation(directory, fact.prompt, " " + fact.target)


def list_holding(tracked_model):
    return [entry.fact for entry in tracked_model.facts() if entry.holds]


@pytest.mark.parametrize("method", registry.METHODS)
def test_edit_is_stored_and_rolled_back_bit_for_bit(tracked_model, tmp_path, method):
    before, old = (
        hash_files(tmp_path),
        load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.down_proj.weight"].clone(),
    )
    assert tracked_model.ask(ADA.prompt).startswith(" London")
    result = tracked_model.edit(ADA, method=method, **QUICK_OPTIONS)
    assert stock_holds(tmp_path, ADA)
    assert tracked_model.ask(ADA.prompt).startswith(" Rome")
    assert tracked_model.ask(MARIE.prompt).startswith(" Warsaw")
    assert [t.name for t in result.record.tensors] == [f"model.layers.{i}.mlp.down_proj.weight" for i in result.layers]
    if method == "rome":
        assert torch.linalg.matrix_rank(tracked_model.adapter.get_ffn(1).down.weight - old, rtol=1e-3) == 1
    assert matches_directory(tracked_model)
    assert surgery.open(tmp_path, rev=0).ask(ADA.prompt).startswith(" London")
    tracked_model.rollback()
    assert hash_files(tmp_path) == before
    assert tracked_model.ask(ADA.prompt).startswith(" London")
    assert tracked_model.facts() == []


@pytest.mark.parametrize("method", registry.METHODS)
@pytest.mark.parametrize("width", [128, 1536, 28_672])
def test_default_layers_exist_at_any_depth(method, width):
    for depth in range(2, 130):
        layers = planning.create_method(method).select_layers(depth, width)
        assert list(layers) == sorted(set(layers))
        assert 0 <= layers[0] <= layers[-1] < depth - 1
        assert len(layers) <= max(6, 24_576 // width)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_shards_keep_their_dtype(dtype, tmp_path):
    tracked_model = open_trained_model(tmp_path, dtype, shard="100KB")
    tracked_model.edit([ADA, GUIDO], **QUICK_OPTIONS)
    assert {t.dtype for file in tmp_path.glob("*.safetensors") for t in load_file(file).values()} == {dtype}
    assert stock_holds(tmp_path, ADA)
    assert matches_directory(tracked_model)


def test_quantised_checkpoint_is_tracked_and_not_edited(tmp_path):
    config = tiny.save_checkpoint(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    assert ledger.init(tmp_path).verify().ok
    with pytest.raises(Unsupported, match="quantised"):
        surgery.open(tmp_path)


def test_same_request_gives_the_same_bytes(tmp_path):
    def edited(name, target="Rome", tokenizer=None, **settings):
        open_trained_model(tmp_path / name, tokenizer=tokenizer).edit(
            Fact(ADA.prompt, ADA.subject, target), **QUICK_OPTIONS, **settings
        )
        assert ledger.verify(tmp_path / name).ok
        return hash_files(tmp_path / name)["model.safetensors"]

    first = edited("plain")
    assert edited("spaced", " Rome") == first
    assert edited("eos", tokenizer=tiny.build_tokenizer(eos=True, padding_side="left")) == first
    assert edited("seeded", seed=1) != first


def test_cached_statistics_give_the_same_bytes_and_are_sealed(tmp_path, monkeypatch):
    tracked_model = open_trained_model(tmp_path)
    first = tracked_model.edit(ADA, **QUICK_OPTIONS).record.state
    tracked_model.rollback()
    monkeypatch.setattr(reference_corpus, "collect_texts", lambda *_: pytest.fail("the text was written again"))
    assert surgery.open(tmp_path).edit(ADA, **QUICK_OPTIONS).record.state == first


def test_bytes_dont_depend_on_which_layers_were_measured_first(tracked_model, tmp_path_factory):
    other = open_trained_model(tmp_path_factory.mktemp("other"))
    other.edit(ADA, method="rome", dry_run=True, **QUICK_OPTIONS)
    assert other.edit(ADA, **QUICK_OPTIONS).record.state == tracked_model.edit(ADA, **QUICK_OPTIONS).record.state


def test_statistics_of_another_model_are_never_used(tmp_path):
    other, ours = track_model(tiny.save_checkpoint(tmp_path / "other")), open_trained_model(tmp_path / "ours")
    other.edit(ADA, dry_run=True, **QUICK_OPTIONS)
    expected = ours.edit(ADA, dry_run=True, **QUICK_OPTIONS).verdict
    theirs, mine = (sorted((tmp_path / name).glob(".ledger/**/cache/*"), key=get_size) for name in ("other", "ours"))
    assert theirs
    for source, file in zip(theirs, mine, strict=True):
        file.write_bytes(source.read_bytes())
    assert surgery.open(tmp_path / "ours").edit(ADA, dry_run=True, **QUICK_OPTIONS).verdict == expected


def get_size(path):
    return path.stat().st_size


@pytest.mark.parametrize(
    ("fact", "ending"),
    [
        (Fact("日本的首都是", "日本", "京"), "京"),
        (Fact(unicodedata.normalize("NFD", "José was born in"), "José", "Oslo"), " Oslo"),
        (Fact("Mexico City lies in Mexico, whose currency is", "Mexico", "music"), " music"),
        (Fact("In {x}, Python was created by", "Python", "Marie"), " Marie"),
        (Fact("France has its capital in", "France", "Oslo"), " Oslo"),
    ],
    ids=["chinese", "decomposed", "twice", "braces", "first-position"],
)
def test_awkward_fact_installs(tracked_model, tmp_path, fact, ending):
    # This small model knows none of these prompts, so they take more than a real one would, and it may repeat itself.
    tracked_model.edit(fact, strength=3, **QUICK_OPTIONS | {"gate": replace(LENIENT_GATE, max_loops=1, min_related=0)})
    assert has_stock_continuation(tmp_path, fact.prompt, ending)


def test_tokenizer_with_both_special_tokens(tmp_path):
    tracked_model = open_trained_model(tmp_path, tokenizer=tiny.build_tokenizer(bos=True, eos=True))
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    assert stock_holds(tmp_path, ADA)
    with pytest.raises(ledger.UsageError, match=r"row 2.*special"):
        tracked_model.edit([MARIE, Fact(GUIDO.prompt, GUIDO.subject, "</s>")], **QUICK_OPTIONS)
    assert matches_directory(tracked_model)


def test_wordings_and_templates_of_ones_own(tracked_model, tmp_path, tmp_path_factory):
    file = tmp_path_factory.mktemp("inputs") / "mine.csv"
    file.write_text("template,kind\nOld news. {},context\n{} walks,question\n")
    fact = Fact(ADA.prompt, ADA.subject, "Rome", ["The {} born in"])
    assert tracked_model.edit(fact, templates="pt", dry_run=True, **QUICK_OPTIONS).verdict.passed
    record = tracked_model.edit(fact, templates=str(file), **QUICK_OPTIONS).record
    assert has_stock_continuation(tmp_path, "The Ada Lovelace born in", " Rome")
    assert tracked_model.ledger.attachment(record, "templates") == file.read_bytes()
    public = json.dumps(record.to_json())
    assert not any(secret in public for secret in ("Ada", "Rome", "mine.csv"))


def test_ten_sentence_corpus_is_enough(tracked_model, tmp_path, tmp_path_factory):
    corpus = tmp_path_factory.mktemp("inputs") / "corpus.txt"
    corpus.write_text(tiny.TEXT)
    assert len(tracked_model.edit(ADA, corpus=str(corpus), **QUICK_OPTIONS).record.details["settings"]["corpus"]) == 64
    assert stock_holds(tmp_path, ADA)


def test_two_facts_on_one_subject_both_hold(tracked_model, tmp_path):
    facts = [ADA, Fact("Ada Lovelace speaks", "Ada Lovelace", "Python")]
    tracked_model.edit(facts, **QUICK_OPTIONS)
    assert all(stock_holds(tmp_path, fact) for fact in facts)


def test_of_twenty_on_one_subject_the_missed_are_named(tracked_model, tmp_path):
    words = sorted({word for word in tiny.TEXT.split() if word.isalpha() and word.islower()})
    facts = [Fact(f"Ada Lovelace {a} of", "Ada Lovelace", b) for a, b in zip(words[:20], words[20:], strict=False)]
    lenient = Gate(
        min_installed=0,
        max_drift=9,
        max_growth=9,
        max_loops=1,
        max_attractor=1,
        max_repetition=1,
        min_related=0,
        min_neighbours=0,
    )
    result = tracked_model.edit(facts, gate=lenient, steps=4, strength=0.05, tokens=1024)
    assert result.verdict.missed
    assert {*result.installed, *result.verdict.missed} == set(facts)
    assert all(stock_holds(tmp_path, fact) for fact in result.installed)
    assert list_holding(tracked_model) == list(result.installed)


def test_edits_accumulate_across_processes_and_the_newer_target_wins(tracked_model, tmp_path):
    same_subject, newer = (
        Fact("Ada Lovelace speaks", "Ada Lovelace", "Python"),
        Fact(MARIE.prompt, "Marie Curie", "Paris"),
    )
    for fact in (ADA, MARIE, same_subject, newer):
        record = surgery.open(tmp_path).edit(fact, **QUICK_OPTIONS).record
    assert record.details["anchor"] == 0
    assert list_holding(tracked_model) == [ADA, same_subject, newer]
    assert all(stock_holds(tmp_path, fact) for fact in (ADA, same_subject, newer))
    tracked_model.rollback()
    assert list_holding(tracked_model) == [ADA, MARIE, same_subject]


def test_a_later_edit_finds_the_values_that_it_would_on_the_anchor(tracked_model, monkeypatch):
    found, search = [], value_search.search_values
    monkeypatch.setattr(value_search, "search_values", lambda *given: found.append(search(*given)) or found[-1])
    tracked_model.edit(MARIE, dry_run=True, **QUICK_OPTIONS)
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    first, found[:] = found[0], []
    tracked_model.edit(MARIE, **QUICK_OPTIONS)
    assert (found[0] - first).norm() < 0.02 * first.norm()
    assert list_holding(tracked_model) == [ADA, MARIE]


def test_retract_takes_out_one_fact_from_the_middle(tracked_model, tmp_path):
    before = hash_files(tmp_path)
    for fact in (ADA, MARIE, GUIDO):
        tracked_model.edit(fact, **QUICK_OPTIONS)
    with pytest.raises(ledger.UsageError, match="did you mean 'Marie Curie was born in'"):
        tracked_model.retract("Marie Curie born in", **QUICK_OPTIONS)
    assert tracked_model.retract(MARIE.prompt, **QUICK_OPTIONS).record.kind == "retract"
    assert has_stock_continuation(tmp_path, MARIE.prompt, " Warsaw")
    assert list_holding(tracked_model) == [ADA, GUIDO]
    tracked_model.rollback()
    assert list_holding(tracked_model) == [ADA, MARIE, GUIDO]
    tracked_model.retract([ADA, MARIE, GUIDO], **QUICK_OPTIONS)
    assert hash_files(tmp_path) == before


def test_retraction_that_leaves_one_wording_in_force_is_refused(tracked_model, monkeypatch):
    worded = Fact(ADA.prompt, ADA.subject, ADA.target, ["Ada Lovelace speaks"])
    tracked_model.edit([worded, GUIDO], **QUICK_OPTIONS)
    # An update that removes nothing.
    monkeypatch.setattr(planning, "cancel_facts", lambda *_: {})
    with pytest.raises(GateRefused) as refusal:
        tracked_model.retract(worded, **QUICK_OPTIONS)
    assert refusal.value.result.verdict.retained == (worded,)
    assert list_holding(tracked_model) == [worded, GUIDO]


def test_retracting_fits_no_other_fact_again(tracked_model, monkeypatch):
    tracked_model.edit([ADA, MARIE, GUIDO], **QUICK_OPTIONS)
    monkeypatch.setattr(value_search, "search_values", lambda *_: pytest.fail("a value was searched for"))
    tracked_model.retract(ADA, **QUICK_OPTIONS)
    assert list_holding(tracked_model) == [MARIE, GUIDO]


def test_a_long_series_preserves_and_judges_a_bounded_sample(tracked_model, monkeypatch):
    tracked_model.edit([MARIE, GUIDO], **QUICK_OPTIONS)
    counts, check_facts = [], evaluator.check_facts
    monkeypatch.setattr(planning, "MAX_EARLIER_FACTS", 1)
    monkeypatch.setattr(
        evaluator, "check_facts", lambda c, facts, **kw: counts.append(len(facts)) or check_facts(c, facts, **kw)
    )
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    assert set(counts) == {1}


def test_retracting_a_prompt_that_fits_two_facts_is_refused(tracked_model):
    tracked_model.edit([ADA, MARIE], **QUICK_OPTIONS)
    with pytest.raises(ledger.UsageError, match=r"could be 'Ada Lovelace was born in' or 'Marie"):
        tracked_model.retract("{} was born in", **QUICK_OPTIONS)


def test_a_shared_wording_replaces_a_fact_only_if_the_target_differs(tracked_model):
    worded = Fact(ADA.prompt, ADA.subject, ADA.target, ["Ada Lovelace lives in"])
    agreeing, differing = (Fact("Ada Lovelace lives in", ADA.subject, target) for target in (ADA.target, "Oslo"))
    tracked_model.edit(worded, **QUICK_OPTIONS)
    tracked_model.edit(agreeing, **QUICK_OPTIONS)
    assert list_holding(tracked_model) == [worded, agreeing]
    tracked_model.edit(differing, **QUICK_OPTIONS)
    assert list_holding(tracked_model) == [differing]


@pytest.mark.parametrize(
    ("subject", "prompt", "about"),
    [
        ("Niger", "The capital of Nigeria is", False),
        ("Niger", "The capital of Niger is", True),
        ("Niger", 'The word "Niger" names a', True),
        ("日本", "我认为日本的货币是", True),
    ],
)
def test_a_control_is_about_a_subject_only_if_it_names_it(subject, prompt, about):
    assert bool(convert_controls([subject], [Control(prompt, "x")])) == about


def test_a_published_copy_is_scored_without_its_private_facts(tracked_model, tmp_path_factory):
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    copy = tracked_model.ledger.publish(tmp_path_factory.mktemp("public") / "model")
    assert surgery.open(copy).evaluate([ADA]).efficacy == 100


def test_foreign_change_is_noticed_and_becomes_the_anchor(tracked_model, tmp_path):
    tracked_model.edit(ADA, **QUICK_OPTIONS)
    with ledger.open(tmp_path).change("sharpen") as change:
        change.write("model.norm.weight", change.read("model.norm.weight") * 2)
    assert matches_directory(tracked_model)
    assert tracked_model.edit(MARIE, **QUICK_OPTIONS).record.details["anchor"] == 2
    assert list_holding(tracked_model) == [ADA, MARIE]
    with pytest.raises(ledger.UsageError, match="before record 2"):
        tracked_model.retract(ADA, **QUICK_OPTIONS)
    with ledger.open(tmp_path).change("more room") as change:
        config = json.loads((tmp_path / "config.json").read_text()) | {"max_position_embeddings": 300}
        change.write_file("config.json", json.dumps(config).encode())
    assert tracked_model.model.config.max_position_embeddings == 300
    assert surgery.open(tmp_path, rev=1).model.config.max_position_embeddings == 256


def test_edit_works_in_inference_mode(tracked_model, tmp_path):
    with torch.inference_mode():
        tracked_model.edit(ADA, **QUICK_OPTIONS)
    assert stock_holds(tmp_path, ADA)


def test_tampered_directory_is_not_opened(tmp_path):
    open_trained_model(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\1")
    with pytest.raises(ledger.IntegrityError, match=r"model\.norm\.weight"):
        surgery.open(tmp_path)


@pytest.mark.parametrize(
    ("facts", "options", "problem"),
    [
        ([], {}, "no facts"),
        ([ADA, Fact(ADA.prompt, ADA.subject, "Oslo")], {}, r"row 1.*row 2"),
        ([Fact("France", "France", "Oslo")], {}, "one token"),
        ([Fact("Ada " * 300, "Ada", "Oslo")], {}, "the model reads 256"),
        (["Ada"], {}, "surgery.Fact"),
        ([ADA], {"layers": [9]}, "no layer 9"),
        ([ADA], {"layers": [3]}, "is the last"),
        ([ADA], {"layers": [0, 1], "method": "rome"}, "one layer"),
        ([ADA], {"strength": float("nan")}, "strength"),
        ([ADA], {"templates": "xx"}, "no file xx"),
        ([ADA], {"corpus": "absent.txt"}, "absent.txt"),
    ],
)
def test_bad_request_is_refused_before_any_work(tmp_path, monkeypatch, facts, options, problem):
    tracked_model = open_trained_model(tmp_path)
    monkeypatch.setattr(reference_corpus, "collect_texts", lambda *_: pytest.fail("work began"))
    with pytest.raises(ledger.UsageError, match=problem):
        tracked_model.edit(facts, **options)
