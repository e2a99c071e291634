"""Second copies of the weights, and adapters, whose weights are elsewhere."""

import json
import re
import shutil

import pytest
from safetensors.numpy import save_file

import ledger
from tests.checksums import hash_files
from tests.gguf_files import save_gguf
from tests.ledger.helpers import (
    INDEX_FILE,
    WEIGHTS_FILE,
    flip_bit,
    get_finding_codes,
    increment_tensors,
    make_weights,
    run_command,
    save_checkpoint,
)


def write_copy(directory, name, seed=0):
    (directory / name).parent.mkdir(exist_ok=True)
    save = save_gguf if name.endswith(".gguf") else save_file
    save({f"native.{key}": values for key, values in make_weights(seed).items()}, directory / name)


@pytest.mark.parametrize(
    "name",
    [
        *("consolidated.safetensors", "pytorch_model.bin", "model.fp16.safetensors"),
        *("original/consolidated.00.pth", "onnx/model.onnx", "model-q4.gguf"),
    ],
)
def test_edit_removes_a_second_copy_and_rollback_restores_it(directory, name):
    write_copy(directory, name)
    write_copy(directory, "head.safetensors")
    original, repository = hash_files(directory), ledger.init(directory, thin=True)
    with repository.change("notes") as change:
        change.write_file("README.md", b"notes")
    assert (directory / name).exists()
    with repository.change("edit") as change:
        change.write("a", change.read("a") + 1)
        assert name in {difference.file for difference in change.preview()}
    assert (
        change.record.details["removed_copies"] == [name] and not (directory / name).exists() and repository.verify().ok
    )
    repository.rollback(to=0)
    assert hash_files(directory) == original and repository.verify(deep=True).ok


def test_commit_removes_only_the_copies_that_were_not_saved_again(directory):
    for name in ("consolidated.safetensors", "pytorch_model.bin"):
        write_copy(directory, name)
    repository = ledger.init(directory)
    write_copy(save_checkpoint(directory, make_weights(1)), "consolidated.safetensors", seed=1)
    assert repository.commit("tuned").details["removed_copies"] == ["pytorch_model.bin"]
    assert not (directory / "pytorch_model.bin").exists() and repository.verify(deep=True).ok


def test_change_to_only_the_copy_is_refused(directory):
    write_copy(directory, "consolidated.safetensors")
    repository, original = ledger.init(directory), hash_files(directory)
    with pytest.raises(ledger.FormatError, match=r"consolidated\.safetensors"):
        increment_tensors(repository, "native.a")
    assert hash_files(directory) == original


def test_copies_that_disagree_are_not_tracked(tmp_path):
    directory = save_checkpoint(tmp_path / "model", make_weights(1), shards=2)
    save_file(make_weights(), directory / WEIGHTS_FILE)
    with pytest.raises(ledger.FormatError, match=INDEX_FILE):
        ledger.init(directory)
    assert not (directory / ".ledger").exists()


def test_index_of_a_single_file_is_no_copy(directory):
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": dict.fromkeys(make_weights(), WEIGHTS_FILE)}))
    assert increment_tensors(ledger.init(directory), "a").files == ()


def save_adapter(directory, base):
    directory.mkdir()
    save_file(make_weights(names=["lora_A", "lora_B"]), directory / "adapter_model.safetensors")
    (directory / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(base)}))
    return directory


def test_adapter_is_bound_to_its_base(directory, tmp_path):
    repository = ledger.init(save_adapter(tmp_path / "adapter", directory))
    increment_tensors(repository, "lora_A")
    (directory / "README.md").write_text("no loader reads this")
    assert repository.verify().ok and repository.verify().unchecked == [] and repository.commit("nothing") is None
    flip_bit(directory / WEIGHTS_FILE, "a")
    assert get_finding_codes(repository.folder) == ["base_changed"]
    repository.commit("accept the new base")
    assert repository.verify().ok
    shutil.rmtree(directory)
    result = run_command("verify", repository.folder)
    assert result.code == 0 and f"Not checked: the adapter's base {directory}" in result.out


def test_rollback_refuses_a_changed_adapter_base(directory, tmp_path):
    repository = ledger.init(save_adapter(tmp_path / "adapter", directory))
    increment_tensors(repository, "lora_A")
    before = hash_files(repository.folder, everything=True)
    flip_bit(directory / WEIGHTS_FILE, "a")
    with pytest.raises(ledger.IntegrityError, match=re.escape(str(directory))):
        repository.rollback()
    assert hash_files(repository.folder, everything=True) == before
    flip_bit(directory / WEIGHTS_FILE, "a")
    assert repository.rollback().state == repository.record(0).state and repository.verify().ok


def test_adapter_finds_its_base_in_the_hub_cache(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = ledger.init(save_adapter(tmp_path / "adapter", "org/base"))
    assert "ledger commit" in repository.verify().unchecked[0]
    cache_entry = tmp_path / "hub" / "models--org--base"
    snapshot = shutil.copytree(directory, cache_entry / "snapshots" / "c0ffee")
    (cache_entry / "refs").mkdir()
    (cache_entry / "refs" / "main").write_text("c0ffee")
    assert repository.commit("bind").details["adapter_base"]["name"] == "org/base"
    (snapshot / "config.json").write_text("{}")
    assert get_finding_codes(repository.folder) == ["base_changed"]


def test_commit_from_an_adapter_is_refused(repository, tmp_path):
    adapter, original = save_adapter(tmp_path / "adapter", repository.folder), hash_files(repository.folder)
    result = run_command("commit", repository.folder, "--from", adapter, "-m", "tuned")
    assert result.code == 1 and "surgery merge" in result.err and "merge_and_unload" in result.err
    assert hash_files(repository.folder) == original


def test_pipeline_components_are_tracked_and_lose_only_their_own_copies(tmp_path):
    directory, weights_name = tmp_path / "pipeline", "diffusion_pytorch_model.safetensors"
    for component in ("unet", "vae"):
        for name in (weights_name, "diffusion_pytorch_model.bin"):
            (directory / component).mkdir(parents=True, exist_ok=True)
            save_file(make_weights(), directory / component / name)
    (directory / "model_index.json").write_text(json.dumps({"unet": ["diffusers", "U"], "vae": ["diffusers", "V"]}))
    (directory / ".ledgerignore").write_text("*\n")
    repository = ledger.init(directory)
    with repository.change("edit") as change:
        change.write("a", make_weights(1)["a"], file=f"unet/{weights_name}")
    assert change.record.details["removed_copies"] == ["unet/diffusion_pytorch_model.bin"]
    assert len(repository.state().files) == 5 and repository.verify().ok
