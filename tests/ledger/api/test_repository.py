import re
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest

import ledger
from ledger.storage.objects.local_store import LocalObjectStore
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    are_identical,
    flip_bit,
    get_finding_codes,
    get_store_path,
    increment_tensors,
    load_checkpoint,
    make_low_rank,
    make_weights,
    save_checkpoint,
)


@pytest.mark.parametrize("in_place", [True, False])
def test_commit_takes_added_removed_reshaped_and_resharded_tensors(repository, tmp_path, in_place):
    before = hash_files(repository.folder)
    tensors = make_weights() | {"new": np.ones(4), "a": make_weights()["a"][:16], "c": make_weights(1)["c"]}
    del tensors["b"]
    other = save_checkpoint(repository.folder if in_place else tmp_path / "other", tensors, shards=3)
    after = hash_files(other)
    record = repository.commit("fine-tuned", None if in_place else other)
    added = {change.name: change for change in record.tensors if change.after}
    assert hash_files(repository.folder) == after and added.keys() == tensors.keys()
    assert {name for name, change in added.items() if change.certificate} == set("defgh")
    assert added["c"].drift["type"] == "numeric" and added["new"].drift == {"type": "created"}
    assert repository.commit("again") is None
    repository.rollback()
    assert hash_files(repository.folder) == before
    repository.rollback(to=1)
    assert hash_files(repository.folder) == after and repository.verify(deep=True).ok


def test_commit_from_a_directory_does_not_discard_an_unrecorded_change(repository, tmp_path):
    (repository.folder / "notes.txt").write_text("mine")
    with pytest.raises(ledger.IntegrityError, match=r"notes\.txt"):
        repository.commit("x", save_checkpoint(tmp_path / "other", make_weights(1)))


def test_commit_that_could_not_be_rolled_back_needs_irreversible(directory):
    repository = ledger.init(directory, thin=True)
    flip_bit(directory / WEIGHTS_FILE, "a")
    with pytest.raises(ledger.Refused, match="--irreversible"):
        repository.commit("overwritten")
    assert repository.commit("overwritten", irreversible=True).tensors[0].drift == {"type": "bytes"}
    assert repository.verify().ok and get_finding_codes(repository.folder, deep=True) == ["object"]


def test_restore_repairs_everything_and_keeps_what_it_displaced(edited):
    before = hash_files(edited.folder)
    (edited.folder / WEIGHTS_FILE).write_bytes(b"truncated")
    (edited.folder / "config.json").unlink()
    (edited.folder / "adapter_config.json").write_text("mine")
    damaged = hash_files(edited.folder)
    record = edited.restore()
    assert hash_files(edited.folder) == before and hash_files(edited.salvaged(record)) == damaged
    assert record.details["files"] == ["adapter_config.json", "config.json", WEIGHTS_FILE]
    edited.gc()
    assert edited.restore() is None and hash_files(edited.salvaged(record)) == damaged and edited.verify(deep=True).ok


def test_restore_that_the_store_cannot_serve_changes_nothing(directory):
    repository = ledger.init(directory, thin=True)
    flip_bit(directory / WEIGHTS_FILE, "a")
    before = hash_files(directory, everything=True)
    with pytest.raises(ledger.IntegrityError, match="tensor a"):
        repository.restore()
    assert hash_files(directory, everything=True) == before


def test_diff_measures_between_any_two_revisions(edited):
    increment_tensors(edited, "a")
    edited.tag("v1")
    assert [change.name for change in edited.diff()] == ["a"]
    drifts = {change.name: change.drift for change in edited.diff(0, "v1")}
    assert drifts.keys() == set("abc") and drifts["a"]["changed"] == 32 * 48
    assert (drifts["a"]["max_abs"], drifts["b"]["max_abs"]) == pytest.approx((2, 1), rel=1e-5)
    assert edited.diff(2, 2) == [] and [change.name for change in edited.diff(3, 2)] == ["c"]


def test_blame_follows_a_tensor_through_a_rename_and_a_resharding(edited):
    tensors = load_checkpoint(edited.folder)
    tensors["z"] = tensors.pop("b")
    save_checkpoint(edited.folder, tensors, shards=2)
    edited.commit("rename")
    save_checkpoint(edited.folder, tensors | {"z": make_weights(1)["a"]}, shards=3)
    edited.commit("retrain and reshard")
    assert [(entry.record.number, entry.change.name) for entry in edited.blame("z")] == [
        (5, "z"),
        (4, "z"),
        (2, "b"),
        (0, "b"),
    ]
    assert [entry.record.number for entry in edited.blame("b", rev=1)] == [0]
    with pytest.raises(ledger.UsageError, match="nope"):
        edited.blame("nope")


def test_tag_is_signed_safe_to_repeat_and_moves_only_with_move(edited):
    assert edited.tag("v1.0").kind == "tag" and edited.tag("v1.0") is None
    with pytest.raises(ledger.UsageError, match="--move"):
        edited.tag("v1.0", 1)
    edited.tag("v1.0", 1, move=True)
    assert edited.tags() == {"v1.0": 1} and edited.record("v1.0").number == 1 and edited.verify().ok


@pytest.mark.parametrize("name", ["12", "abcdef12", "", "two words", "-x", "a\n"])
def test_tag_that_could_be_misread_is_refused(repository, name):
    with pytest.raises(ledger.UsageError, match=re.escape(repr(name))):
        repository.tag(name)


def test_checkout_writes_a_whole_directory_or_none(edited, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    assert are_identical(load_checkpoint(edited.checkout(empty, 0)), make_weights())
    for target, message in ((empty, "isn't empty"), (edited.folder / "inner", "inside the model directory")):
        with pytest.raises(ledger.UsageError, match=message):
            edited.checkout(target)
    shutil.rmtree(get_store_path(edited.folder) / "packs")
    with pytest.raises(ledger.IntegrityError):
        edited.checkout(tmp_path / "broken", 0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["empty", "home", "model"]


def test_gc_clears_caches_and_leftovers_and_never_a_revision(edited):
    with edited.change("undone") as change:
        change.update("d", make_low_rank())
        change.attach("facts", b"text")
    edited.rollback(to=0)
    expected = hash_files(edited.folder, everything=True)
    edited.cached("moments", "fingerprint", lambda: ({"c": np.ones(1000)}, {}))
    (get_store_path(edited.folder) / "objects" / ("0" * 64)).write_bytes(b"orphan")
    (get_store_path(edited.folder) / "packs" / ".partial-0").write_bytes(b"half")
    result = edited.gc()
    assert result.freed > 8000 and result.store > (edited.folder / WEIGHTS_FILE).stat().st_size
    assert hash_files(edited.folder, everything=True) == expected and edited.verify(deep=True).ok


def test_commit_refuses_a_file_that_is_written_to_while_it_is_stored(repository, monkeypatch):
    flip_bit(repository.folder / WEIGHTS_FILE, "a")
    add_delta = LocalObjectStore.add_delta

    def add_delta_after_write(*arguments):
        flip_bit(repository.folder / WEIGHTS_FILE, "a", 4)
        add_delta(*arguments)

    with monkeypatch.context() as patch, pytest.raises(ledger.IntegrityError, match="tensor a"):
        patch.setattr(LocalObjectStore, "add_delta", add_delta_after_write)
        repository.commit("still training")
    assert repository.head.number == 0 and repository.commit("done").number == 1 and repository.verify(deep=True).ok


def test_log_limit_may_exceed_a_machine_integer(edited):
    assert len(edited.log(10**30)) == 4
    with pytest.raises(ledger.UsageError, match="-1"):
        edited.log(-1)


def test_version_is_that_of_the_package():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert ledger.__version__ == project["version"]
