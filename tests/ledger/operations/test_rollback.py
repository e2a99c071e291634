import os
import re
import shutil

import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    are_identical,
    flip_bit,
    get_store_path,
    increment_tensors,
    load_checkpoint,
    make_weights,
    save_checkpoint,
)


def test_repeated_rollback_walks_back_and_never_reinstalls(repository):
    states = [hash_files(repository.folder)]
    for name in "abc":
        increment_tensors(repository, name)
        repository.tag(f"after-{name}")
        states.append(hash_files(repository.folder))
    for expected in reversed(states[:-1]):
        repository.rollback()
        assert hash_files(repository.folder) == expected
    with pytest.raises(ledger.Refused):
        repository.rollback()
    assert repository.head.number == 9 and repository.verify(deep=True).ok


def test_edit_after_a_rollback_does_not_bring_the_undone_one_back(edited):
    edited.rollback()
    increment_tensors(edited, "d")
    assert [record.number for record in edited.lineage()] == [5, 2, 1, 0]
    edited.rollback()
    edited.rollback()
    assert edited.head.state == edited.record(1).state and edited.verify().ok


def test_rollback_goes_forward_too_and_is_certified(edited):
    newest = hash_files(edited.folder)
    edited.rollback(to=0)
    record = edited.rollback(to=edited.record(3).digest[:8])
    assert hash_files(edited.folder) == newest
    assert {change.certificate["parts"][0]["source"]["revision"] for change in record.tensors} == {3}
    edited.rollback()
    assert edited.head.state == edited.record(2).state and edited.verify(deep=True).ok


def test_rollback_to_the_present_state_does_nothing(edited):
    edited.rollback(to=1)
    before = hash_files(edited.folder, everything=True)
    assert edited.rollback(to=1) is None and hash_files(edited.folder, everything=True) == before


def test_rollback_to_the_present_state_does_not_vouch_for_damaged_files(edited):
    flip_bit(edited.folder / WEIGHTS_FILE, "h")
    with pytest.raises(ledger.IntegrityError, match="tensor h"):
        edited.rollback(to=3)


def test_rollback_refuses_to_overwrite_an_unrecorded_change(edited):
    flip_bit(edited.folder / WEIGHTS_FILE, "c")
    before = hash_files(edited.folder, everything=True)
    with pytest.raises(ledger.IntegrityError, match="tensor c"):
        edited.rollback()
    assert hash_files(edited.folder, everything=True) == before


def test_damaged_object_is_never_installed(edited):
    (pack,) = get_store_path(edited.folder).glob("packs/*.pack")
    flip_bit(pack, "c")
    before = hash_files(edited.folder)
    with pytest.raises(ledger.IntegrityError, match="tensor c"):
        edited.rollback()
    assert hash_files(edited.folder) == before and edited.verify().ok
    assert {finding.tensor for finding in edited.verify(deep=True).findings} == {"c"}


def test_bytes_that_the_store_lost_are_saved_before_they_are_overwritten(repository):
    before = hash_files(repository.folder)
    flip_bit(next(get_store_path(repository.folder).glob("packs/*.pack")), "a")
    increment_tensors(repository, "a")
    repository.rollback()
    assert hash_files(repository.folder) == before and repository.verify(deep=True).ok


def test_thin_ledger_saves_a_tensor_on_its_first_change(directory):
    repository, before = ledger.init(directory, thin=True), hash_files(directory)
    stored = [*get_store_path(directory).glob("objects/*"), *get_store_path(directory).glob("packs/*")]
    assert sum(path.stat().st_size for path in stored) < 1000
    increment_tensors(repository, "a")
    with repository.change("restructure") as change:
        change.remove("b")
    repository.rollback(to=0)
    assert hash_files(directory) == before and repository.verify(deep=True).ok


def test_any_revision_is_rebuilt_after_the_working_files_are_destroyed(edited, tmp_path):
    (edited.folder / WEIGHTS_FILE).unlink()
    (edited.folder / "config.json").unlink()
    assert are_identical(
        load_checkpoint(edited.checkout(tmp_path / "old", 1)), make_weights() | {"a": make_weights()["a"] + 1}
    )


def test_store_holds_a_large_file_whole(tmp_path):
    directory = save_checkpoint(tmp_path / "large", make_weights(names="ab", shape=(2100, 2100)))
    (pack,) = get_store_path(ledger.init(directory).folder).glob("packs/*.pack")
    assert pack.read_bytes() == (directory / WEIGHTS_FILE).read_bytes() and ledger.verify(directory, deep=True).ok


def test_a_copy_of_the_directory_made_with_hard_links_is_unchanged(edited, tmp_path):
    linked_copy = shutil.copytree(edited.folder, tmp_path / "twin", copy_function=os.link)
    before = hash_files(linked_copy, everything=True)
    edited.rollback()
    assert hash_files(linked_copy, everything=True) == before and ledger.verify(linked_copy).ok and edited.verify().ok


@pytest.mark.parametrize("revision", [4, -1, "nope", "abcdef", "9" * 5000, 1.5])
def test_unknown_revision_is_named(edited, revision):
    with pytest.raises(ledger.UsageError, match=re.escape(str(revision))):
        edited.rollback(to=revision)


@pytest.mark.parametrize("mode", [0o600, 0o755])
def test_removed_file_is_restored_with_its_mode(directory, mode):
    (directory / "script").write_text("text")
    (directory / "script").chmod(mode)
    repository = ledger.init(directory)
    with repository.change("remove") as change:
        change.remove_file("script")
    repository.rollback()
    assert (directory / "script").stat().st_mode & 0o777 == mode
