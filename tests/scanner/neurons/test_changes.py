import numpy as np
import pytest

import ledger
import scanner
import surgery
from tests import tiny


def reorder_neurons(repository, layer, order):
    with repository.change("reorder") as change:
        for part, axis in (("gate", 0), ("up", 0), ("down", 1)):
            name = f"model.layers.{layer}.mlp.{part}_proj.weight"
            change.write(name, change.read(name).take(order, axis))


@pytest.fixture
def repository(tmp_path):
    repository = ledger.init(tiny.save_checkpoint(tmp_path / "model"))
    yield repository
    assert repository.verify().ok


def test_identity_survives_a_permutation(repository):
    reorder_neurons(repository, 2, np.roll(np.arange(192), 1))
    moved = [((2, neuron), (2, (neuron + 1) % 192)) for neuron in range(192)]
    assert scanner.diff(repository.folder) == scanner.Changes(3 * 192, [], moved, [], [])


def test_a_change_is_reported_between_any_revisions(repository):
    assert scanner.diff(repository.folder) == scanner.Changes(4 * 192, [], [], [], [])
    surgery.ablate(repository.folder, [(0, 7)])
    surgery.ablate(repository.folder, [(3, 1)])
    repository.tag("pruned")
    assert scanner.diff(repository.folder).changed == [(3, 1)]
    assert scanner.diff(repository.folder, 0).changed == [(0, 7), (3, 1)]
    assert scanner.diff(repository.folder, after=1).changed == [(0, 7)]


def test_a_neuron_that_another_displaces_has_vanished(repository):
    reorder_neurons(repository, 1, [1, 0, *range(2, 192)])
    surgery.ablate(repository.folder, [(1, 1)])
    assert scanner.diff(repository.folder, 0) == scanner.Changes(
        4 * 192 - 2, [], [((1, 1), (1, 0))], [(1, 0)], [(1, 1)]
    )


def test_two_models_of_different_depth(repository, tmp_path):
    model = tiny.build_model()
    del model.model.layers[1]
    model.config.num_hidden_layers = 3
    model.save_pretrained(tmp_path / "shallow")
    ledger.init(tmp_path / "shallow")
    changes = scanner.diff(repository.folder, other=tmp_path / "shallow")
    assert changes.vanished == [(1, neuron) for neuron in range(192)]
    assert (changes.unchanged, len(changes.moved), changes.moved[0]) == (192, 384, ((2, 0), (1, 0)))
