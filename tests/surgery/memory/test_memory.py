import json
import shutil
import unicodedata

import numpy as np
import pytest
import torch

import ledger
import surgery
from surgery import Memory, Trunk
from surgery.architectures.registry import create_adapter
from tests import tiny

ENTRIES = {
    "The capital of France is": "Paris",
    "Ada Lovelace was born in": {"city": "London", "year": 1815},
    "The river runs to the sea": [1, None],
    "日本的首都是": "东京",
}
BELOW, OWN, ABOVE = (f"model.layers.{layer}.mlp.down_proj.weight" for layer in (0, 1, 2))


def create_tracked_model(directory, kind="llama", **options):
    ledger.init(tiny.save_checkpoint(directory, kind, **options))
    return surgery.open(directory)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture
def tracked_model(checkpoint, tmp_path):
    repository = ledger.init(shutil.copytree(checkpoint, tmp_path / "model"))
    yield surgery.open(repository.folder)
    assert repository.verify().ok


@pytest.fixture
def memory(tracked_model):
    memory = Memory(tracked_model, layer=1)
    memory.write(ENTRIES)
    return memory


@pytest.fixture
def snapshot_path(memory, tmp_path):
    memory.snapshot(tmp_path / "memory")
    return tmp_path / "memory"


def perturb_tensor(tracked_model, name):
    """Change one value, which a sample of the weights would miss."""
    array = tracked_model.ledger.read(name).copy()
    array.flat[-1] += 1
    with tracked_model.ledger.change("perturb") as change:
        change.write(name, array)
    return change.record


def edit_json_file(tracked_model, path, edit):
    fields = json.loads(tracked_model.ledger.read_file(path))
    edit(fields)
    with tracked_model.ledger.change("rewrite") as change:
        change.write_file(path, json.dumps(fields).encode())


def recall_values(memory):
    return [results[0].value for results in memory.recall_many(list(ENTRIES))]


@pytest.mark.parametrize("kind", ["gpt2", "opt", "gpt_neox", "llama", "bloom", "mamba", "bamba"])
def test_trunk_returns_the_models_states_and_lists_exactly_their_weights(tmp_path, kind):
    tracked_model = create_tracked_model(tmp_path, kind)
    trunk, rows, model = Trunk(tracked_model, 1), [[5, 9, 14], [7, 8, 9, 10, 11]], tiny.build_model(kind)
    adapter, captured = create_adapter(model), []

    def capture_input(_, args, kwargs):
        captured.append(args[0] if args else kwargs["hidden_states"])

    for row, states in zip(rows, trunk.states(rows), strict=True):
        with adapter.blocks[2].register_forward_pre_hook(capture_input, with_kwargs=True):
            model(torch.tensor([row]))
        torch.testing.assert_close(states, captured[-1][0])

    model.requires_grad_(True)
    with adapter.blocks[1].register_forward_hook(lambda _, __, out: captured.append(out[0])):
        model(torch.tensor(rows[1:]), use_cache=False)
    captured[-1].sum().backward()
    reached = {
        name
        for name, value in adapter.get_stored_parameters(tracked_model.ledger.tensors()).items()
        if value.grad is not None
    }
    assert set(trunk.weights) == reached


def test_trunk_weights_include_every_expert(tmp_path):
    tracked_model = create_tracked_model(tmp_path, "mixtral")
    expected = {name for name in tracked_model.ledger.tensors() if ".layers.0." in name or "embed" in name}
    assert set(Trunk(tracked_model, 0).weights) == expected and sum("experts" in name for name in expected) >= 2


def test_graft_breaks_the_seal_only_at_or_below_the_layer(tracked_model, memory):
    surgery.Graft([2], width=8, name="high")(tracked_model)
    assert recall_values(memory) == list(ENTRIES.values())
    surgery.Graft([1], width=8, name="low")(tracked_model)
    with pytest.raises(ledger.SealError, match=f"record {tracked_model.ledger.head.number} .*grafts.low"):
        recall_values(memory)


def test_recall_returns_the_nearest_first(memory):
    assert recall_values(memory) == list(ENTRIES.values())
    results = memory.recall("The capital of France is it", k=9)
    assert results[0].value == "Paris" and len(results) == 4
    assert [entry.score for entry in results] == sorted((entry.score for entry in results), reverse=True)


def test_single_writes_equal_a_batched_write_and_replace_old_values(tracked_model, memory, tmp_path):
    other = Memory(tracked_model, 1)
    assert other.recall("anything") == [] and other.recall_many([]) == []
    for text, value in [*((text, "old") for text in ENTRIES), *ENTRIES.items()]:
        other.write({text: value})
    other.snapshot(tmp_path / "other")
    restored = Memory.restore(tracked_model, tmp_path / "other")
    for expected, actual in zip(memory.recall("Paris", 4), restored.recall("Paris", 4), strict=True):
        assert expected[:2] == actual[:2] and expected.score == pytest.approx(actual.score, abs=1e-5)


def test_nfc_and_nfd_forms_are_one_text(memory):
    memory.write({"Zürich": 1, unicodedata.normalize("NFD", "Zürich"): 2})
    assert len(memory) == 5 and memory.recall("Zürich")[0].value == 2


@pytest.mark.parametrize(
    "entries", [{"a": 1, " ": 2}, {"a": object()}, {"a": np.nan}, {3: 1}, "ab", {"\ud800": 1}, {"a ": 1, "q " * 300: 1}]
)
def test_invalid_write_changes_nothing(memory, entries):
    with pytest.raises(ledger.UsageError):
        memory.write(entries)
    assert len(memory) == 4 and recall_values(memory) == list(ENTRIES.values())


def test_empty_memory_restores_and_accepts_writes(tracked_model, tmp_path):
    Memory(tracked_model).snapshot(tmp_path / "empty")
    memory = Memory.restore(tracked_model, tmp_path / "empty")
    memory.write(ENTRIES)
    assert recall_values(memory) == list(ENTRIES.values())


def test_snapshot_restores_after_resharding(memory, snapshot_path, tmp_path):
    assert Memory.restore(create_tracked_model(tmp_path / "copy", shard="200KB"), snapshot_path).recall(
        "Rome", 4
    ) == memory.recall("Rome", 4)


@pytest.mark.parametrize("name", [ABOVE, "model.norm.weight"])
def test_edit_above_the_layer_keeps_the_seal(tracked_model, memory, snapshot_path, name):
    before = memory.recall("Rome", 4)
    perturb_tensor(tracked_model, name)
    assert Memory.restore(tracked_model, snapshot_path).recall("Rome", 4) == memory.recall("Rome", 4) == before


@pytest.mark.parametrize("name", [BELOW, OWN, "model.embed_tokens.weight"])
def test_edit_of_the_encoder_is_reported_until_rolled_back(tracked_model, memory, snapshot_path, name):
    perturb_tensor(tracked_model, name)
    tracked_model.rollback()
    record = perturb_tensor(tracked_model, name)
    perturb_tensor(tracked_model, ABOVE)
    for operation in (
        lambda: Memory.restore(tracked_model, snapshot_path),
        lambda: memory.recall("a"),
        lambda: memory.write({"a": 1}),
    ):
        with pytest.raises(
            ledger.SealError, match=rf"encoder: record {record.number} \(change: perturb\) changed {name}\."
        ):
            operation()
    tracked_model.rollback(0)
    assert (
        recall_values(Memory.restore(tracked_model, snapshot_path)) == recall_values(memory) == list(ENTRIES.values())
    )


def test_rollback_of_the_encoder_is_reported(tracked_model, memory):
    perturb_tensor(tracked_model, BELOW)
    memory.reencode()
    with pytest.raises(ledger.SealError, match=rf"record {tracked_model.rollback().number} \(rollback"):
        memory.recall("a")


def test_another_model_of_the_same_shape_is_refused(snapshot_path, tmp_path):
    with pytest.raises(ledger.SealError, match="embed_tokens"):
        Memory.restore(create_tracked_model(tmp_path / "other", seed=1), snapshot_path)


def test_only_config_keys_that_affect_states_break_the_seal(tracked_model, memory):
    edit_json_file(
        tracked_model, "config.json", lambda config: config.update(transformers_version="5.0.0", use_cache=False)
    )
    assert recall_values(memory) == list(ENTRIES.values())
    edit_json_file(tracked_model, "config.json", lambda config: config.update(rms_norm_eps=0.1))
    with pytest.raises(ledger.SealError, match=r"config\.json.*record 2"):
        recall_values(memory)


def test_another_tokenizer_is_refused(tracked_model, snapshot_path):
    edit_json_file(tracked_model, "tokenizer.json", lambda tokenizer: tokenizer["model"].update(merges=[]))
    with pytest.raises(ledger.SealError, match="tokenizer"):
        Memory.restore(tracked_model, snapshot_path)


@pytest.mark.parametrize("damage", [lambda data: data[:-32], lambda data: data[:-1] + bytes([data[-1] ^ 1])])
def test_missing_or_wrong_digest_is_refused_until_reencoded(tracked_model, snapshot_path, damage):
    snapshot_path.write_bytes(damage(snapshot_path.read_bytes()))
    with pytest.raises(ledger.SealError, match="digest"):
        Memory.restore(tracked_model, snapshot_path)
    unverified = Memory.restore(tracked_model, snapshot_path, verify=False)
    unverified.snapshot(snapshot_path)
    with pytest.raises(ledger.SealError, match="reencode"):
        Memory.restore(tracked_model, snapshot_path)
    unverified.reencode()
    unverified.snapshot(snapshot_path)
    assert recall_values(Memory.restore(tracked_model, snapshot_path)) == list(ENTRIES.values())


def test_changed_payload_is_refused(tracked_model, snapshot_path):
    snapshot_path.write_bytes(snapshot_path.read_bytes().replace(b"Paris", b"Parma"))
    with pytest.raises(ledger.SealError, match="digest"):
        Memory.restore(tracked_model, snapshot_path)


@pytest.mark.parametrize("data", [b"", b"text", ledger.seal({"keys": np.zeros(2)}, "0")])
def test_non_snapshot_file_is_refused_even_unverified(tracked_model, tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises((ledger.SealError, ledger.FormatError)):
        Memory.restore(tracked_model, tmp_path / "file", verify=False)


def test_recall_fails_under_another_encoder_until_reencoded(memory, tmp_path):
    words = sorted(set(tiny.TEXT.split()))
    texts = [" ".join(words[start : start + 4]) for start in range(40)]
    memory.write({text: text for text in texts})
    memory.snapshot(tmp_path / "memory")
    other = create_tracked_model(tmp_path / "other", seed=1)
    unverified = Memory.restore(other, tmp_path / "memory", verify=False)

    def count_correct(memory):
        return sum(results[0].value == text for text, results in zip(texts, memory.recall_many(texts), strict=True))

    assert count_correct(memory) == 40 and count_correct(unverified) < 6
    with pytest.raises(ledger.SealError):
        unverified.write({"more": 1})
    unverified.snapshot(tmp_path / "resealed")
    with pytest.raises(ledger.SealError):
        Memory.restore(other, tmp_path / "resealed")
    unverified.reencode()
    unverified.snapshot(tmp_path / "reencoded")
    assert count_correct(Memory.restore(other, tmp_path / "reencoded")) == 40


def test_snapshot_inside_the_tracked_directory_is_refused(tracked_model, memory):
    with pytest.raises(ledger.UsageError):
        memory.snapshot(tracked_model.ledger.folder / "memory")
    assert not (tracked_model.ledger.folder / "memory").exists()


def test_layer_out_of_range_is_reported(tracked_model):
    with pytest.raises(ledger.UsageError, match=r"layer 4.*0 to 3"):
        Memory(tracked_model, 4)
