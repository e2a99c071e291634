import hashlib
import json
import os
import re

import numpy as np
import pytest

import ledger
from ledger.storage.database import Database
from tests.checksums import hash_files
from tests.ledger.helpers import (
    INDEX_FILE,
    WEIGHTS_FILE,
    are_identical,
    get_store_path,
    increment_tensors,
    load_checkpoint,
    make_low_rank,
    make_weights,
)


def test_record_holds_plain_digests_and_a_measured_drift(repository):
    old = make_weights()["a"]
    new = old.copy()
    new[0, :3] += np.float32([0.5, -2, 1])
    with repository.change("three values") as change:
        change.write("a", new)
    (changed,) = change.record.tensors
    assert changed.before.sha256 == hashlib.sha256(old.tobytes()).hexdigest()
    assert changed.after.sha256 == hashlib.sha256(new.tobytes()).hexdigest()
    assert changed.certificate is None
    norm = np.sqrt(0.25 + 4 + 1)
    expected = {"changed": 3, "nonfinite": 0, "max_abs": 2, "l2": norm, "relative": norm / np.linalg.norm(old)}
    assert changed.drift.pop("type") == "numeric" and changed.drift == pytest.approx(expected, rel=1e-5)
    assert are_identical(load_checkpoint(repository.folder), make_weights() | {"a": new})
    assert repository.verify(deep=True).ok


def test_change_of_one_bit_is_kept_and_values_that_are_not_finite_are_counted(repository):
    values = repository.read("a")
    values[0, 0], values[0, 1] = np.nextafter(values[0, 0], np.float32(9)), np.nan
    with repository.change("tiny") as change:
        change.write("a", values)
    drift = change.record.tensors[0].drift
    assert (drift["changed"], drift["nonfinite"]) == (2, 1) and 0 < drift["max_abs"] < 1e-6
    assert repository.verify(deep=True).ok


def test_exception_in_the_block_leaves_nothing(repository):
    before = hash_files(repository.folder, everything=True)
    with pytest.raises(ZeroDivisionError), repository.change("doomed") as change:
        change.write("a", make_weights(1)["a"])
        change.attach("note", b"text")
        raise ZeroDivisionError
    assert hash_files(repository.folder, everything=True) == before
    with pytest.raises(ledger.UsageError):
        change.write("a", make_weights(1)["a"])


def test_values_are_taken_when_they_are_written(repository):
    values = make_weights(1)["a"]
    with repository.change("snapshot") as change:
        change.write("a", values)
        values[:] = 0
    assert are_identical(load_checkpoint(repository.folder), make_weights() | {"a": make_weights(1)["a"]})
    assert repository.verify().ok


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("a", np.zeros((32, 48)), "stored as F32 .* are F64"),
        ("a", np.zeros((48, 32), "f4"), r"\[48, 32\]"),
        ("a", np.zeros((32, 48), ">f4"), "can't store"),
        ("a", [1.0], "can't store values of type list"),
        ("a", b"short", "5 bytes don't make"),
        ("transformer.a", np.zeros((32, 48), "f4"), "did you mean a"),
    ],
)
def test_values_that_do_not_fit_are_refused(repository, name, values, message):
    with pytest.raises(ledger.UsageError, match=message), repository.change("wrong") as change:
        change.write(name, values)
    assert repository.head.number == 0


def test_details_that_json_cannot_hold_are_refused_and_nothing_changes(repository):
    before = hash_files(repository.folder, everything=True)
    with (
        pytest.raises(ledger.UsageError, match="finite"),
        repository.change("x", details={"loss": float("nan")}) as change,
    ):
        change.write("a", make_weights(1)["a"])
    assert hash_files(repository.folder, everything=True) == before


@pytest.mark.parametrize("kind", ["rollback", "init", "tag", "Two Words"])
def test_caller_cannot_take_a_reserved_kind(repository, kind):
    with pytest.raises(ledger.UsageError, match="kind"), repository.change("x", kind=kind):
        pass


def test_change_planned_on_a_stale_head_is_refused(repository):
    planned = repository.head
    with pytest.raises(ledger.StaleHead), repository.change("late") as change:
        change.write("a", make_weights(1)["a"])
        increment_tensors(ledger.open(repository.folder), "b")
    with pytest.raises(ledger.StaleHead), repository.change("later", base=planned):
        pass
    assert [record.message for record in repository.log()][1:] == ["bump b"]
    assert repository.verify().ok


def test_tag_does_not_make_a_plan_stale(repository):
    with repository.change("fine", base=repository.head) as change:
        change.write("a", make_weights(1)["a"])
        repository.tag("v1")
    assert change.record.number == 2 and repository.verify().ok


def test_swap_is_certified_from_the_bytes_alone(repository):
    with repository.change("called an edit") as change:
        change.write("a", make_weights()["b"])
        change.write("b", make_weights()["a"])
    sources = {c.name: (c.certificate["parts"][0]["source"]["name"], c.drift) for c in change.record.tensors}
    assert sources == {"a": ("b", None), "b": ("a", None)}
    assert repository.verify(deep=True).deep["certificates"] == 2


def test_adding_removing_and_reshaping_update_the_index(sharded):
    before = hash_files(sharded.folder)
    with sharded.change("restructure") as change:
        change.put("new", np.arange(5, dtype="i2"))
        change.put("a", np.ones((2, 2), "f2"))
        change.remove("b")
        change.write_file("notes/README.md", b"hello")
    expected = make_weights() | {"new": np.arange(5, dtype="i2"), "a": np.ones((2, 2), "f2")}
    del expected["b"]
    index = json.loads((sharded.folder / INDEX_FILE).read_text())
    assert are_identical(load_checkpoint(sharded.folder), expected) and index["weight_map"].keys() == expected.keys()
    assert index["metadata"]["total_size"] == sum(values.nbytes for values in expected.values())
    assert {c.name: c.drift["type"] for c in change.record.tensors} == {"new": "created", "a": "bytes", "b": "removed"}
    sharded.rollback()
    assert hash_files(sharded.folder) == before and not (sharded.folder / "notes").exists()
    assert sharded.verify(deep=True).ok


def test_tensor_that_moves_to_a_new_shard_stays_in_the_model(sharded):
    with sharded.change("move") as change:
        change.remove("a")
        change.put("a", make_weights()["a"], file="model-extra.safetensors")
    assert are_identical(load_checkpoint(sharded.folder), make_weights()) and sharded.verify(deep=True).ok


def test_change_that_a_loader_would_not_see_is_refused(sharded):
    (sharded.folder / WEIGHTS_FILE).write_bytes(b"unrecorded")
    with pytest.raises(ledger.IntegrityError, match=WEIGHTS_FILE):
        increment_tensors(sharded, "a")


def test_change_that_would_reach_through_a_tracked_link_is_refused(directory):
    (directory / "latest").symlink_to(WEIGHTS_FILE)
    repository = ledger.init(directory)
    with pytest.raises(ledger.Refused, match="latest"):
        increment_tensors(repository, "a")
    assert repository.verify().ok


def test_tensors_in_a_file_of_their_own_are_not_loaded(repository):
    with repository.change("extra") as change:
        change.put("gate", np.zeros(3, "f4"), file="extra.safetensors")
    assert "gate" not in repository.tensors() and repository.read("gate").shape == (3,)
    with repository.change("gone") as change:
        change.remove_file("extra.safetensors")
    assert repository.head.state == repository.record(0).state and repository.verify(deep=True).ok


@pytest.mark.parametrize(
    "path", ["../out", "/tmp/out", ".ledger/ledger.db", "a/../../b", ".git/config", "x.safetensors"]
)
def test_file_outside_the_tracked_part_is_refused(repository, path):
    with pytest.raises(ledger.UsageError, match=re.escape(path)), repository.change("x") as change:
        change.write_file(path, b"")


def test_change_cannot_remove_all_weights_or_hide_a_file_under_another(repository):
    with pytest.raises(ledger.FormatError, match="safetensors"), repository.change("x") as change:
        change.remove_file(WEIGHTS_FILE)
    with pytest.raises(ledger.LedgerError, match=r"config\.json"), repository.change("x") as change:
        change.write_file("config.json/inner", b"")
    assert repository.verify().ok


@pytest.mark.parametrize("untracked_path", ["notes.txt", "notes.txt/.git/HEAD"])
def test_untracked_file_is_never_overwritten(repository, untracked_path):
    (repository.folder / untracked_path).parent.mkdir(parents=True, exist_ok=True)
    (repository.folder / untracked_path).write_text("mine")
    with pytest.raises(ledger.Refused, match=re.escape(untracked_path.split("/")[0])), repository.change("x") as change:
        change.write_file("notes.txt", b"theirs")
    assert (repository.folder / untracked_path).read_text() == "mine"


def test_preview_gives_the_digests_that_the_commit_records(repository):
    with repository.change("x") as change:
        change.update("a", make_low_rank())
        preview = [difference.after for difference in change.preview()]
    assert preview == [changed.after for changed in change.record.tensors] and repository.verify().ok


def test_attachment_is_signed_private_and_not_guessable(repository):
    with repository.change("note") as change:
        change.attach("facts", b"Rome")
    digest = change.record.attachments["facts"]
    assert repository.attachment(repository.head, "facts") == b"Rome" and digest != hashlib.sha256(b"Rome").hexdigest()
    assert repository.verify(deep=True).ok
    (get_store_path(repository.folder) / "objects" / digest).write_bytes(b"Oslo")
    with pytest.raises(ledger.IntegrityError, match="attachment facts"):
        repository.attachment(repository.head, "facts")
    assert not repository.verify(deep=True).ok


def test_create_builds_a_directory_or_nothing(tmp_path):
    with pytest.raises(KeyError), ledger.create(tmp_path / "new", "built") as change:
        change.put("a", np.ones(3))
        raise KeyError
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    with ledger.create(tmp_path / "new", "built") as change:
        change.put("a", np.ones(3))
        change.write_file("config.json", b"{}")
    report = ledger.verify(tmp_path / "new", deep=True)
    assert (
        are_identical(load_checkpoint(tmp_path / "new"), {"a": np.ones(3)})
        and report.ok
        and report.heads_compared == ["remembered"]
    )


def test_new_objects_and_their_names_are_synced_before_the_record(repository, monkeypatch):
    objects, synced, fsync, append = get_store_path(repository.folder) / "objects", [], os.fsync, Database.append_record

    def check_then_append(database, record, state):
        inodes = [(objects / change.after.sha256).stat().st_ino for change in record.tensors]
        assert objects.stat().st_ino in synced[max(map(synced.index, inodes)) :]
        append(database, record, state)

    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(Database, "append_record", check_then_append)
    increment_tensors(repository, "a", "b")
    assert repository.verify(deep=True).ok
