"""Each check that compares a fingerprint instead of a digest finds one flipped bit."""

import hashlib
import os

import numpy as np
import pytest

import ledger
from ledger.utils.content import BLOCK_SIZE, Bytes, FileRange
from ledger.utils.fingerprints import FingerprintingHasher, matches_fingerprint
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    are_identical,
    flip_bit,
    get_store_path,
    load_checkpoint,
    make_low_rank,
    make_weights,
    save_checkpoint,
)


def test_fingerprint_depends_on_every_byte_and_not_on_the_blocks(tmp_path):
    data, hasher = np.random.default_rng(0).bytes(1000), FingerprintingHasher()
    for start in range(0, len(data), 7):
        hasher.update(data[start : start + 7])
    digest, fingerprint = hasher.finalize()
    assert digest == hashlib.sha256(data).hexdigest() and matches_fingerprint(Bytes(data), fingerprint)
    others = [data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :] for index in range(len(data))]
    assert not any(matches_fingerprint(Bytes(other), fingerprint) for other in (*others, data[:-1], data + b"\0"))
    assert not matches_fingerprint(FileRange(tmp_path / "absent", 0, len(data)), fingerprint)


def test_working_file_that_changes_after_the_update_is_refused(repository):
    with pytest.raises(ledger.IntegrityError, match="unrecorded"), repository.change("update") as change:
        change.update("a", make_low_rank())
        flip_bit(repository.folder / WEIGHTS_FILE, "a")
    assert repository.head.number == 0


def test_update_starts_from_the_recorded_bytes_if_the_working_file_is_damaged(repository):
    with repository.change("update") as change:
        flip_bit(repository.folder / WEIGHTS_FILE, "a", 3)
        change.update("a", make_low_rank())
        flip_bit(repository.folder / WEIGHTS_FILE, "a", 3)
    assert np.array_equal(repository.read("a"), make_low_rank().apply(make_weights()["a"]))
    assert repository.verify(deep=True).ok


def test_update_is_refused_without_an_intact_copy(repository):
    for path in (repository.folder / WEIGHTS_FILE, *get_store_path(repository.folder).rglob("*.pack")):
        flip_bit(path, "a")
    with pytest.raises(ledger.IntegrityError, match="no intact copy"), repository.change("update") as change:
        change.update("a", make_low_rank())


def test_damaged_pack_is_found_before_the_last_intact_copy_is_overwritten(repository):
    (pack,) = get_store_path(repository.folder).rglob("*.pack")
    flip_bit(pack, "a")
    with repository.change("update") as change:
        change.update("a", make_low_rank())
    repository.rollback()
    assert are_identical(load_checkpoint(repository.folder), make_weights())


@pytest.mark.parametrize("method", ["update", "write"])
def test_spool_that_is_damaged_after_hashing_is_refused(tmp_path, method):
    shape = (BLOCK_SIZE // 1024, 256)
    repository = ledger.init(save_checkpoint(tmp_path / "large", make_weights(names="a", shape=shape)))
    before = hash_files(repository.folder)
    with pytest.raises(ledger.IntegrityError, match="no intact copy"), repository.change("damaged") as change:
        getattr(change, method)("a", make_low_rank(shape) if method == "update" else np.ones(shape, np.float32))
        spool_fd = change._builder._spool.fd
        os.pwrite(spool_fd, bytes([os.pread(spool_fd, 1, 9)[0] ^ 1]), 9)
    assert hash_files(repository.folder) == before and repository.verify(deep=True).ok


@pytest.mark.parametrize("update_count", [1, 2])
def test_drift_of_updates_is_that_of_the_stored_bytes(tmp_path, update_count):
    shape = (1100, 1000)
    old = make_weights(names="a", shape=shape)["a"].astype(ledger.NUMPY_DTYPES["BF16"])
    repository = ledger.init(save_checkpoint(tmp_path / "large", {"a": old}))
    with repository.change("updates") as change:
        for seed in range(update_count):
            change.update("a", make_low_rank(shape, seed))
    delta, drift = repository.read("a").astype(float) - old.astype(float), change.record.tensors[0].drift
    assert (drift["changed"], drift["max_abs"]) == (np.count_nonzero(delta), pytest.approx(abs(delta).max()))
    assert drift["l2"] == pytest.approx(np.linalg.norm(delta), rel=1e-5)
    assert drift["relative"] == pytest.approx(drift["l2"] / np.linalg.norm(old.astype(float)), rel=1e-5)
