import csv
import dataclasses
import io
import json
import re

import numpy as np
import pytest
import torch
from scipy import stats

import ledger
import scanner
import surgery
from scanner.neurons import activations
from surgery.architectures.registry import create_adapter
from surgery.errors import Unsupported
from surgery.models.loading import load_model
from surgery.models.neurons import FfnId
from tests import tiny
from tests.scanner import planted


@pytest.fixture
def repository(tmp_path):
    repository = planted.create_repository(tmp_path / "model")
    yield repository
    assert repository.verify().ok


def compute_unbatched_activations(model, rows):
    adapter, magnitudes = create_adapter(model), []
    down_projections = [layer.ffn.down.module for layer in adapter.layers]

    def capture_magnitudes(_module, inputs):
        magnitudes.append(inputs[0].flatten(0, -2)[-1].abs())

    hooks = [down.register_forward_pre_hook(capture_magnitudes) for down in down_projections]
    predicted = [int(model(torch.tensor([row]), use_cache=False).logits[0, -1].argmax()) for row in rows]
    for hook in hooks:
        hook.remove()
    return torch.cat(magnitudes).view(len(rows), -1).numpy(), predicted


@pytest.mark.parametrize("model_type", ["gpt2", "gptj", "opt", "mistral", "gemma2", "bloom"])
def test_batched_activations_equal_unbatched_ones(model_type, monkeypatch):
    monkeypatch.setattr(activations, "BATCH_PROMPTS", 3)
    model, rows = tiny.build_model(model_type), [[5, 9, 14], [5, 9], [*range(20, 33)], [7], [5, 9, 14, 3]]
    adapter = create_adapter(model)
    widths = {FfnId(layer.index): layer.ffn.width for layer in adapter.layers}
    observations = list(activations.compute_activations(adapter, widths, rows))
    magnitudes, predicted = compute_unbatched_activations(model, rows)
    np.testing.assert_allclose([observation.magnitudes for observation in observations], magnitudes, atol=1e-4)
    assert [observation.next_token for observation in observations] == predicted


def test_attribution_ranks_the_labels_and_predicts_the_effect_of_ablation(repository):
    probes = [dataclasses.replace(probe, answer="is") for probe in planted.build_probes()]
    catalog = scanner.scan(repository.folder, probes)
    indices = np.r_[
        catalog.select(top=catalog.summarize()["labelled"]), catalog.select(reason="attribution not positive")
    ]
    assert set(catalog.places(indices)) == set(planted.PLANTED_LABELS)
    attributions = [row[f"attribution_{row['label']}"] for row in catalog.iterate_rows(catalog.select(top=2))]
    assert attributions[0] > attributions[1] > 0
    assert scanner.scan(repository.folder, probes, attribution=False).summarize()["labelled"] == 6

    def score_answers():
        model, tokenizer = load_model(repository.folder), tiny.build_tokenizer()
        rows = tokenizer([probe.prompt for probe in probes if probe.label == "paris"]).input_ids
        scores = torch.stack([model(torch.tensor([row])).logits[0, -1].log_softmax(-1) for row in rows])
        return float(scores[:, tokenizer(" is").input_ids[0]].mean())

    before, strongest = score_answers(), catalog.attribution[0].argmax(keepdims=True)
    surgery.ablate(repository.folder, catalog.places(strongest))
    assert before - score_answers() == pytest.approx(catalog.attribution[0].max(), rel=0.3)


def test_a_scan_leaves_a_trainable_model_without_gradients(repository):
    tracked_model = surgery.open(repository.folder)
    model = tracked_model.model.requires_grad_().train()
    with torch.no_grad():
        scanner.scan(tracked_model, [dataclasses.replace(probe, answer="is") for probe in planted.build_probes(8)])
    assert model.training and all(value.requires_grad and value.grad is None for value in model.parameters())


def test_a_catalog_of_format_1_opens(repository):
    catalog = scanner.scan(repository.folder, planted.build_probes())
    names = "widths", "identity", "means", "t", "df", "halves", "verdict", "kappa"
    settings = {"alpha": 0.05, "half_level": 0.01, "min_kappa": 0.4, "seed": 0}
    meta = {"format": 1, "classes": list(catalog.classes), "settings": settings, "probes": catalog.probes}
    with repository.change("scan", kind="scan") as change:
        change.attach(
            "catalog", ledger.seal({name: getattr(catalog, name) for name in names}, catalog.fingerprint, meta)
        )
    loaded = scanner.load(repository.folder)
    assert (loaded.record, loaded.settings.attribution) == (2, False)
    assert list(loaded.iterate_rows(loaded.select())) == list(catalog.iterate_rows(catalog.select()))
    np.testing.assert_array_equal(loaded.observations, catalog.observations)


def test_planted_neurons_and_only_those_are_found(repository):
    probes = planted.build_probes()
    catalog = scanner.scan(repository.folder, probes)
    labelled = np.flatnonzero(catalog.label != "abstain")
    assert dict(zip(catalog.places(labelled), catalog.label[labelled], strict=True)) == planted.PLANTED_LABELS
    assert catalog.places(catalog.select(reason="dead")) == [planted.DEAD_NEURON]

    magnitudes, _ = compute_unbatched_activations(
        load_model(repository.folder), tiny.build_tokenizer()([probe.prompt for probe in probes]).input_ids
    )
    alive = catalog.reason != "dead"
    expected = stats.ttest_ind(magnitudes[0::2, alive], magnitudes[1::2, alive], equal_var=False).statistic
    np.testing.assert_allclose(catalog.t[alive], expected, atol=1e-3, rtol=1e-3)


def test_a_catalog_is_sealed_to_its_weights(repository):
    with pytest.raises(ledger.UsageError, match=re.escape(str(repository.folder))):
        scanner.load(repository.folder)
    original = scanner.scan(repository.folder, planted.build_probes())
    assert (repository.head.kind, repository.head.tensors, repository.head.details["labelled"]) == ("scan", (), 6)
    assert "Paris" not in json.dumps(repository.head.details)
    assert list(scanner.load(repository.folder).iterate_rows()) == list(original.iterate_rows())

    surgery.ablate(repository.folder, [(3, 9)])
    with pytest.raises(ledger.SealError, match=f"record {original.record}"):
        scanner.load(repository.folder)
    assert scanner.load(repository.folder, original.record).record == original.record
    rescanned = scanner.scan(repository.folder, planted.build_probes())
    assert rescanned.places(rescanned.select(reason="dead", layers=[3])) == [(3, 9)]

    repository.rollback()
    assert scanner.load(repository.folder).record == original.record


def test_an_open_model_is_scanned_at_the_current_head(repository):
    tracked_model = surgery.open(repository.folder)
    surgery.ablate(repository.folder, [(3, 9)])
    assert scanner.scan(tracked_model, planted.build_probes()).summarize()["labelled"] == 5


def test_a_modified_checkpoint_is_refused(tmp_path):
    repository = planted.create_repository(tmp_path)
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"\x11")
    with pytest.raises(ledger.Refused):
        scanner.scan(tmp_path, planted.build_probes())
    assert repository.head.number == 0


def test_refusals_record_nothing(repository, tmp_path):
    with pytest.raises(ledger.UsageError, match="256"):
        scanner.scan(repository.folder, [*planted.build_probes(), scanner.Probe("is " * 300, "rome")])
    assert repository.head.number == 0
    with pytest.raises(Unsupported, match="Mamba"):
        scanner.scan(ledger.init(tiny.save_checkpoint(tmp_path / "mamba", "mamba")).folder)


def test_selection_and_export(repository):
    catalog = scanner.scan(repository.folder, planted.build_probes())
    assert set(catalog.places(catalog.select(top=6))) == set(planted.PLANTED_LABELS)
    assert catalog.places(catalog.select("Rome", layers=[1])) == [(1, 150)]
    assert (np.diff(np.abs(catalog.t[catalog.select("paris")])) <= 0).all()
    for filters in ({"label": "oslo"}, {"layers": [4]}, {"reason": "unknown"}, {"top": 0}, {"experts": 0}):
        with pytest.raises(ledger.UsageError):
            catalog.select(**filters)

    file = io.StringIO()
    dataclasses.replace(catalog, classes=("=1+1", "rome")).write_csv(file)
    rows = list(csv.DictReader(io.StringIO(file.getvalue())))
    assert [float(row["t"]) for row in rows] == catalog.t.tolist()
    assert (rows[192 + 5]["label"], rows[192 + 5]["identity"]) == ("'=1+1", catalog.identity[192 + 5].tobytes().hex())


@pytest.mark.real
@pytest.mark.slow
def test_gpt2_has_neurons_of_both_built_in_classes(tmp_path):
    repository = ledger.init(tmp_path / "gpt2", "openai-community/gpt2")
    summary = scanner.scan(repository.folder).summarize()
    assert summary["neurons"] == 36_864
    assert min(summary["labels"].values()) > 10
    factual, syntactic = (statistics["mean_tokens"] for statistics in summary["probes"].values())
    assert abs(factual - syntactic) < 0.25
    assert repository.verify().ok
