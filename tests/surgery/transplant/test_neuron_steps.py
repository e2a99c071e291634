import numpy as np
import pytest
import torch

import ledger
from surgery.models.loading import load_model
from surgery.models.neurons import StoredNeurons
from tests.surgery.transplant.helpers import (
    TOKEN_IDS,
    UP,
    apply_steps,
    assert_refused,
    compute_logits,
    create_repository,
    read_tensors,
)


def randomize_biases(repository):
    with repository.change("biases that aren't zero") as change:
        for name, tensor in repository.tensors().items():
            if name.endswith(".bias"):
                change.write(name, np.random.default_rng(0).normal(0, 0.1, tensor.shape).astype("f4"))
    return repository


@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {}), ("gpt2", {"n_inner": 64}), ("phi3", {}), ("opt", {}), ("gpt_neox", {})]
)
def test_permutation_keeps_the_logits_and_a_partial_one_does_not(tmp_path, model_type, options):
    repository = randomize_biases(create_repository(tmp_path, model_type, **options))
    before = compute_logits(repository.folder)
    complete = apply_steps(repository, {"op": "permute", "layers": "1-2", "seed": 3})
    assert complete.count("certified") == len(complete.tensors) >= 4
    torch.testing.assert_close(compute_logits(repository.folder), before, atol=1e-4, rtol=0)
    partial = apply_steps(
        repository,
        {"op": "permute", "layers": 1, "seed": 4, "only": StoredNeurons(repository).layers[1][1, None].down.name},
    )
    assert partial.count("certified") == len(partial.tensors) == 1
    assert (compute_logits(repository.folder) - before).abs().max() > 0.05
    assert repository.verify(deep=True).ok


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "phi3", "opt"])
def test_dropping_neurons_equals_zeroing_them(tmp_path, model_type):
    repository = randomize_biases(create_repository(tmp_path, model_type))
    zeroed, neurons = load_model(repository.folder), StoredNeurons(repository)
    for layer in range(4):
        down = neurons.layers[layer][layer, None].down
        down.select(zeroed.get_parameter(down.name))[5:37] = 0
    result = apply_steps(repository, {"op": "drop_neurons", "neurons": "5-36"})
    assert list(result.config.values()) == [neurons.widths[0, None] - 32] and result.count("measured") == 0
    torch.testing.assert_close(compute_logits(repository.folder), zeroed(TOKEN_IDS).logits, atol=1e-4, rtol=0)
    assert repository.verify(deep=True).ok


def test_steps_on_neurons_compose_into_one_certificate(repository, donor):
    old, donor_tensors = read_tensors(repository.folder)[UP], read_tensors(donor)[UP.replace(".1.", ".3.")]
    scatter = {"op": "scatter", "from": "d", "layers": 3, "neurons": [7, 9], "to": 1, "at": [0, 2]}
    result = apply_steps(repository, scatter, {"op": "select_neurons", "neurons": "3-0"}, donor=donor)
    assert torch.equal(
        read_tensors(repository.folder)[UP], torch.stack([old[3], donor_tensors[9], old[1], donor_tensors[7]])
    )
    parts = next(change for change in result.record.tensors if change.name == UP).certificate["parts"]
    assert [(part["take"], part["put"]) for part in parts] == [([3, 1], [0, 2]), ([9, 7], [1, 3])]
    assert repository.verify(deep=True, donors=[donor]).deep["unchecked"] == []


def test_catalog_selects_neurons_of_the_weights_that_it_describes(repository, donor, tmp_path):
    _, identities = next(StoredNeurons(ledger.init(tmp_path / "scanned", donor)).compute_identities([1]))
    table = tmp_path / "selected.csv"
    table.write_text("layer,neuron,identity\n" + "".join(f"1,{n},{identities[n].tobytes().hex()}\n" for n in (4, 8)))
    assert_refused(repository, "1:4", {"op": "scatter", "table": table, "to": 2}, error=ledger.SealError)
    old = read_tensors(repository.folder)[UP].clone()
    result = apply_steps(repository, {"op": "scatter", "from": "d", "table": table}, donor=donor)
    old[[4, 8]] = read_tensors(donor)[UP][[4, 8]]
    assert (
        torch.equal(read_tensors(repository.folder)[UP], old)
        and result.record.details["steps"][0]["table"] == "selected.csv"
    )


def test_layer_that_a_table_leaves_out_keeps_its_index_in_to(repository, donor, tmp_path):
    (table := tmp_path / "selected.csv").write_text("layer,neuron\n1,4\n")
    result = apply_steps(
        repository, {"op": "scatter", "from": "d", "table": table, "layers": [0, 1], "to": [2, 3]}, donor=donor
    )
    assert {entry.name.split(".")[2] for entry in result.tensors} == {"3"}
