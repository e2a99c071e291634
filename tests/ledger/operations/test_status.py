"""`status` reports what `verify` would, and reads only the files whose metadata changed."""

import json
import mmap
import os
import tempfile
from pathlib import Path

import pytest

import ledger
from ledger.formats.checkpoint import CheckpointListing
from ledger.storage import stat_cache
from tests.checksums import hash_files
from tests.ledger.helpers import WEIGHTS_FILE, flip_bit, increment_tensors, make_weights, run_command, save_checkpoint


@pytest.fixture
def tmp_path():
    """Outside pytest's base directory, which CI puts on tmpfs, where nothing is cached."""
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory).resolve()


@pytest.fixture(autouse=True)
def cache_small_files(monkeypatch):
    monkeypatch.setattr(stat_cache, "MIN_CACHED_SIZE", 1000)


@pytest.fixture
def hashed_paths(monkeypatch, tmp_path):
    if stat_cache.find_file_system(tmp_path) not in stat_cache._FILE_SYSTEMS:
        pytest.skip("nothing is cached on this file system")
    paths, scan = [], CheckpointListing.scan

    def record_scan(self):
        paths.extend(path for path in self.headers if path.endswith(".safetensors"))
        return scan(self)

    monkeypatch.setattr(CheckpointListing, "scan", record_scan)
    return paths


def flip_and_restore_mtime(directory):
    before = (directory / WEIGHTS_FILE).stat()
    flip_bit(directory / WEIGHTS_FILE, "h")
    os.utime(directory / WEIGHTS_FILE, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "tensor": lambda directory: flip_bit(directory / WEIGHTS_FILE, "h"),
    "tensor with the old mtime": flip_and_restore_mtime,
    "config": lambda directory: (directory / "config.json").write_text("{}"),
    "extra file": lambda directory: (directory / "notes").write_text(""),
    "missing file": lambda directory: (directory / "config.json").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_status_matches_verify_and_rollback_refuses(repository, change):
    increment_tensors(repository, "a")
    assert repository.status().clean
    CHANGES[change](repository.folder)
    before = hash_files(repository.folder, everything=True)
    assert repository.status().changes == repository.verify().findings != []
    assert json.loads(run_command("status", repository.folder, "--json").out)["clean"] is False
    assert run_command("rollback", repository.folder, "--to", 0).code == 1
    assert hash_files(repository.folder, everything=True) == before


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("names", ["a", "abcdef"])
def test_no_file_is_hashed_again_after_init_a_change_or_a_rollback(tmp_path, hashed_paths, shards, names):
    repository = ledger.init(tmp_path / "copy", save_checkpoint(tmp_path / "source", make_weights(), shards))
    hashed_paths.clear()
    assert repository.status().clean
    increment_tensors(repository, *names)
    repository.rollback()
    assert repository.status().clean and hashed_paths == []
    assert repository.verify().ok and len(hashed_paths) == shards


@pytest.mark.parametrize("names", ["a", "abcdef"])
def test_change_to_other_tensors_does_not_hide_an_unrecorded_one(repository, names):
    flip_bit(repository.folder / WEIGHTS_FILE, "h")
    assert not repository.status().clean
    increment_tensors(repository, *names)
    assert [change.tensor for change in repository.status().changes] == ["h"]


def test_write_through_an_already_dirty_memory_map_is_seen(repository):
    with open(repository.folder / WEIGHTS_FILE, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-1] = mapped[-1]
        assert repository.status().clean
        mapped[-1] ^= 1
        assert not repository.status().clean


def test_file_is_not_cached_while_a_write_could_share_its_timestamp(directory, hashed_paths, monkeypatch):
    monkeypatch.setattr(stat_cache.time, "clock_gettime_ns", lambda clock: 0)
    repository = ledger.init(directory)
    assert repository.status().clean and hashed_paths == [WEIGHTS_FILE, WEIGHTS_FILE]


def test_damaged_cache_is_ignored(repository, home, hashed_paths):
    (path,) = home.glob("stats/*")
    flip_bit(path, offset=-20)
    assert repository.status().clean and hashed_paths == [WEIGHTS_FILE]


def test_diff_and_tag_warn_of_unrecorded_changes(edited, caplog):
    edited.diff()
    edited.tag("clean")
    assert caplog.messages == []
    (edited.folder / "config.json").write_text("{}")
    edited.diff()
    edited.tag("dirty")
    assert ["config.json" in message for message in caplog.messages] == [True, True]
