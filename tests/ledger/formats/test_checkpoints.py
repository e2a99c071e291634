"""Checkpoints as they come from other tools."""

import json
import os
import subprocess
import sys
import threading
import tracemalloc
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize
from safetensors.numpy import load_file, save_file

import ledger
from ledger.core.dtypes import DTYPES, count_bits
from ledger.formats.registry import read_header
from ledger.utils import lease
from ledger.utils.content import Bytes
from tests.checksums import hash_files
from tests.ledger.helpers import (
    INDEX_FILE,
    WEIGHTS_FILE,
    are_identical,
    build_raw_file,
    execute_sql,
    get_finding_codes,
    get_store_path,
    increment_tensors,
    load_checkpoint,
    make_weights,
    run_command,
    save_checkpoint,
)

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="leases are Linux's")


def get_init_error(directory):
    before = hash_files(directory, everything=True)
    result = run_command("init", directory)
    assert (
        result.code == 2 and hash_files(directory, everything=True) == before and not (directory / ".ledger").exists()
    )
    return result.err


def test_rollback_restores_a_header_that_the_writer_would_order_differently(tmp_path):
    metadata = {f"key{number}": "value" for number in range(16)}
    repository = ledger.init(save_checkpoint(tmp_path / "model", make_weights(), metadata=metadata))
    before = hash_files(repository.folder)
    save_checkpoint(repository.folder, make_weights() | {"new": np.ones(2)}, metadata=metadata)
    repository.commit("saved again")
    repository.rollback()
    assert hash_files(repository.folder) == before and repository.verify(deep=True).ok


def test_every_dtype_and_odd_shape_is_changed_and_rolled_back_as_bytes(tmp_path):
    specs = {dtype: (dtype, [2, 8]) for dtype in DTYPES} | {"scalar": ("F32", []), "empty": ("F32", [0])}
    header, end = {}, 0
    for name, (dtype, shape) in specs.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + count_bits(dtype, shape) // 8],
        }
    (tmp_path / "model").mkdir()
    (path := tmp_path / "model" / WEIGHTS_FILE).write_bytes(original := build_raw_file(header, bytes(end)))
    repository = ledger.init(path.parent)
    assert len(DTYPES) == 22 and repository.tensors()["F4"].size == 8
    with repository.change("all") as change:
        for name, tensor in repository.tensors().items():
            change.write(name, b"\x01" * tensor.size)
    assert {bytes(fields["data"]).strip(b"\x01") for _, fields in deserialize(path.read_bytes())} == {b""}
    kinds = {changed.name: changed.drift["type"] for changed in change.record.tensors if changed.drift}
    assert (kinds["F4"], kinds["BF16"], kinds["F8_E4M3"], kinds["scalar"]) == ("bytes", "numeric", "numeric", "numeric")
    repository.rollback()
    assert path.read_bytes() == original and repository.verify(deep=True).ok


@needs_linux
@pytest.mark.parametrize("thin", [False, True])
def test_unshared_file_is_patched_in_place(directory, thin):
    repository = ledger.init(directory, thin=thin)
    inode = (repository.folder / WEIGHTS_FILE).stat().st_ino
    increment_tensors(repository, "a")
    assert (repository.folder / WEIGHTS_FILE).stat().st_ino == inode and repository.verify().ok


@needs_linux
def test_reading_waits_for_another_writers_lease(repository):
    with repository.change("x") as change:
        lease_fd = lease.acquire_lease(repository.folder / WEIGHTS_FILE)
        threading.Timer(0.1, os.close, [lease_fd]).start()
        assert change.read("a").tobytes() == make_weights()["a"].tobytes()


def test_file_mapped_by_another_process_does_not_change(repository):
    script = "import mmap,sys; f=open(sys.argv[1],'rb'); m=mmap.mmap(f.fileno(),0,prot=1); f.close(); a=m[:]"
    command = [
        sys.executable,
        "-uc",
        f"{script}; print(); input(); sys.exit(a != m[:])",
        repository.folder / WEIGHTS_FILE,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
        reader.stdout.readline()
        increment_tensors(repository, "a")
        reader.communicate(b"\n")
    assert reader.returncode == 0 and repository.verify().ok


@needs_linux
def test_reader_who_arrives_under_the_lease_gets_the_old_bytes_and_no_process_is_killed(repository, monkeypatch):
    from ledger.transaction.journal import Journal

    original, readers, withdraw = (repository.folder / WEIGHTS_FILE).read_bytes(), [], Journal.withdraw_files
    leases, take = [], lease.acquire_lease

    def open_then_withdraw(journal, intent):
        assert lease.is_lease_held(leases[-1])
        readers.append(subprocess.Popen(["cat", repository.folder / WEIGHTS_FILE], stdout=subprocess.PIPE))
        while lease.is_lease_held(leases[-1]):
            pass
        withdraw(journal, intent)

    monkeypatch.setattr("ledger.transaction.writer.acquire_lease", lambda path: leases.append(take(path)) or leases[-1])
    monkeypatch.setattr(Journal, "withdraw_files", open_then_withdraw)
    increment_tensors(repository, "a")
    assert readers[0].communicate()[0] == original
    assert (
        are_identical(load_checkpoint(repository.folder), make_weights() | {"a": make_weights()["a"] + 1})
        and repository.verify().ok
    )


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_linked_file_is_never_written_through(directory, tmp_path, link):
    blob = (directory / WEIGHTS_FILE).rename(tmp_path / "blob")
    link(blob, directory / WEIGHTS_FILE)
    original, repository = blob.read_bytes(), ledger.init(directory)
    increment_tensors(repository, "a")
    assert blob.read_bytes() == original != (directory / WEIGHTS_FILE).read_bytes() and repository.verify().ok


def test_hub_cache_is_refused_and_can_be_copied_from(directory, tmp_path):
    snapshot = tmp_path / "hub" / "models--org--name" / "snapshots" / "c0ffee"
    snapshot.mkdir(parents=True)
    for path in directory.iterdir():
        (snapshot / path.name).symlink_to(path)
    assert "--from" in get_init_error(snapshot)
    repository = ledger.init(tmp_path / "copy", snapshot)
    assert (
        repository.head.details["source"] == "org/name@c0ffee" and not (repository.folder / WEIGHTS_FILE).is_symlink()
    )
    assert repository.verify().ok


@pytest.mark.parametrize("mode", [0o644, 0o600, 0o444, 0o664])
def test_file_keeps_its_mode(directory, mode):
    (directory / WEIGHTS_FILE).chmod(mode)
    repository = ledger.init(directory)
    for names in ("a", "abcdefgh"):
        increment_tensors(repository, *names)
    with repository.change("restructure") as change:
        change.remove("a")
    repository.rollback(to=0)
    assert (directory / WEIGHTS_FILE).stat().st_mode & 0o777 == mode and repository.verify().ok
    assert bool(get_store_path(directory).stat().st_mode & 0o007) == bool(mode & 0o004)


def test_private_files_stay_private_in_new_shards_and_in_the_store(directory, tmp_path):
    (directory / WEIGHTS_FILE).chmod(0o644)
    repository = ledger.init(directory)
    assert get_store_path(directory).stat().st_mode & 0o004
    (directory / "token.txt").touch(0o600)
    (directory / WEIGHTS_FILE).chmod(0o600)
    repository.commit("a private file")
    assert not get_store_path(directory).stat().st_mode & 0o077
    for path in save_checkpoint(tmp_path / "other", make_weights(1), shards=2).iterdir():
        path.chmod(0o644)
    for step in (lambda: repository.commit("re-shard", tmp_path / "other"), repository.rollback):
        step()
        assert {path.stat().st_mode & 0o777 for path in directory.glob("*.safetensors")} == {0o600}
    assert repository.verify(deep=True).ok


def test_download_of_a_tracked_directory_verifies_in_the_hub_cache_and_is_not_written_to(edited, tmp_path):
    snapshot = tmp_path / "models--org--name" / "snapshots" / "c0ffee"
    (snapshot / ".ledger").mkdir(parents=True)
    for name in (WEIGHTS_FILE, "config.json", ".ledger/ledger.db", ".ledger/lock"):
        (snapshot / name).symlink_to(edited.folder / name)
    assert ledger.verify(snapshot).ok and "--from" in run_command("rollback", snapshot).err


def test_edit_goes_to_the_single_file_that_the_loader_prefers(tmp_path):
    directory = save_checkpoint(tmp_path / "model", make_weights(), shards=2)
    save_file(make_weights(), directory / WEIGHTS_FILE)
    repository = ledger.init(directory)
    assert len(repository.head.tensors) == 16
    assert [change.file for change in increment_tensors(repository, "a").tensors if change.after] == [WEIGHTS_FILE]
    assert repository.state().files.keys() == {WEIGHTS_FILE, "config.json"} and repository.verify().ok


def test_edit_goes_to_the_file_that_the_config_names(directory):
    save_file(make_weights(), directory / "other.safetensors")
    (directory / "config.json").write_text('{"transformers_weights": "other.safetensors"}')
    repository = ledger.init(directory)
    assert [change.file for change in increment_tensors(repository, "a").tensors if change.after] == [
        "other.safetensors"
    ]
    assert repository.verify().ok
    (directory / "config.json").write_text('{"transformers_weights": ".cache/x.safetensors"}')
    with pytest.raises(ledger.FormatError, match=r"\.cache/x\.safetensors"):
        repository.commit("redirect")


@pytest.mark.parametrize(
    "shard", ["gone.safetensors", "../model/model.safetensors", "/etc/passwd", ".cache/x.safetensors"]
)
def test_index_that_names_a_missing_or_outside_shard_is_refused(directory, shard):
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": {"a": shard}}))
    assert shard in get_init_error(directory)


def make_entry(start, end, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


MALFORMED_FILES = {
    "hole": build_raw_file({"a": make_entry(0, 2), "b": make_entry(4, 6)}, bytes(6)),
    "overlaps": build_raw_file({"a": make_entry(0, 4), "b": make_entry(2, 6)}, bytes(6)),
    "trailing": build_raw_file({"a": make_entry(0, 2)}, bytes(3)),
    "missing from its end": build_raw_file({"a": make_entry(0, 4)}, bytes(3)),
    "duplicate name a": build_raw_file(b'{"a": %b, "a": %b}' % ((json.dumps(make_entry(0, 1)).encode(),) * 2), b"x"),
    "past the end": (99_000_000).to_bytes(8, "little") + b"{}",
    "over the limit": (2**63).to_bytes(8, "little") + b"{}",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "nested too deeply": build_raw_file(b'{"a":' + b"[" * 100_000),
    "unknown dtype": build_raw_file({"a": make_entry(0, 1, "F7")}, b"x"),
    "don't fit": build_raw_file({"a": make_entry(0, 1, "F4", [3])}, b"x"),
    "malformed": build_raw_file({"a": make_entry(0, 1, shape=[True])}, b"x"),
    "surrogates": build_raw_file({"\ud800": make_entry(0, 1)}, b"x"),
    "metadata": build_raw_file({"__metadata__": {"a": 1}}),
    "JSON object": build_raw_file(b"[]"),
    "runs past": b"",
}


@pytest.mark.parametrize("cause", MALFORMED_FILES)
def test_malformed_file_is_refused_in_little_memory(directory, cause):
    (directory / WEIGHTS_FILE).write_bytes(MALFORMED_FILES[cause])
    assert cause in get_init_error(directory)
    tracemalloc.start()
    with pytest.raises(ledger.FormatError):
        ledger.init(directory)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@given(st.lists(st.tuples(st.integers(0, 150), st.sampled_from(b'0123456789"{}[],: -.eUF\0\xff')), max_size=3))
def test_header_is_accepted_only_if_the_safetensors_library_reads_it_alike(edits):
    data = bytearray(
        build_raw_file(
            {"a": make_entry(0, 4, "F16", [2]), "b": make_entry(4, 7), "__metadata__": {"k": "v"}}, b"1234567"
        )
    )
    for offset, byte in edits:
        data[offset] = byte
    expected = None
    with suppress(SafetensorError):
        expected = {name: bytes(fields["data"]) for name, fields in deserialize(bytes(data))}
    with suppress(ledger.FormatError):
        locations = read_header(Bytes(data), len(data), "file").locations
        assert {name: data[location.start :][: location.size] for name, location in locations.items()} == expected


@pytest.mark.parametrize(
    ("name", "advice"), [("pytorch_model.bin", "convert them"), ("m.gguf", "GGUF"), ("x", "no weights")]
)
def test_directory_without_safetensors_is_refused_with_advice(directory, name, advice):
    (directory / WEIGHTS_FILE).unlink()
    (directory / name).write_bytes(b"cos\nsystem\n(S'exit 1'\ntR.")
    assert advice in get_init_error(directory)


def test_second_init_is_refused_and_loses_nothing(edited, directory):
    before = hash_files(edited.folder, everything=True)
    assert (
        "ledger commit" in run_command("init", directory).err
        and "isn't empty" in run_command("init", directory, "--from", directory).err
    )
    assert hash_files(edited.folder, everything=True) == before and edited.verify().ok


def test_database_needs_no_wal(edited):
    assert execute_sql(edited.folder, "PRAGMA journal_mode") == [("delete",)]
    assert sorted(os.listdir(edited.folder / ".ledger")) == ["ledger.db", "lock", "store"]


@needs_linux
def test_read_only_directory_verifies(edited):
    for path in [edited.folder, *edited.folder.rglob("*")]:
        path.chmod(0o555 if path.is_dir() else 0o444)
    # Root ignores modes unless it gives that power up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    results = [
        subprocess.run(
            [*unprivileged, sys.executable, "-m", "ledger", *command, edited.folder], capture_output=True, text=True
        )
        for command in (["verify", "--deep"], ["rollback"])
    ]
    assert [result.returncode for result in results] == [0, 1] and results[1].stderr.startswith("error: Permission")


def test_names_that_are_not_ascii_survive(tmp_path):
    directory = tmp_path / "modèle ?#%20"
    directory.mkdir()
    save_file({'层\n"\\😀': np.ones(2), "\uffff": np.ones(3)}, directory / "权重.safetensors")
    repository = ledger.init(directory)
    increment_tensors(repository, "\uffff")
    assert load_file(directory / "权重.safetensors")["\uffff"][0] == 2 and repository.verify(deep=True).ok
    Path(os.fsdecode(os.fsencode(directory) + b"/\xff")).write_text("")
    assert get_finding_codes(directory) == ["file_extra"] and run_command("verify", directory).code == 1
    assert "rename or remove" in run_command("restore", directory).err
