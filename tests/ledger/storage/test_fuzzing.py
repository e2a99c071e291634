"""Random changes to what the ledger's parsers read give the recorded bytes, or one of the ledger's own errors."""

import hashlib
import random
import shutil
import tarfile
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import get_store_path

CASE_COUNT = 80


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats" / "2.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    ledger.Keyring().trust(tmp_path / "key.pub")
    return ledger.open(tmp_path / "model")


def mutate_bytes(original, rng):
    """Half of the changes are near the end, where an object has its description and a batch its entries."""
    data = bytearray(original)
    offset = rng.randrange(rng.choice([0, max(0, len(data) - 150)]), len(data))
    patch = rng.choice([rng.randbytes(1), b"\xff" * 4, b"0", b"9", b"-1", b"99999999999", b"[]", b"null", b""])
    data[offset : offset + rng.choice([1, len(patch)])] = patch
    return bytes(data)


def test_fuzzed_store(stored, tmp_path):
    rng, store, accepted_count = random.Random(0), get_store_path(stored.folder), 0
    paths = sorted([*store.glob("objects/*"), *store.glob("packs/*.batch"), *store.glob("packs/*.json")])
    expected = {revision: hash_files(stored.checkout(tmp_path / str(revision), revision)) for revision in (1, 4)}
    for _ in range(CASE_COUNT):
        path, revision = rng.choice(paths), rng.choice(list(expected))
        original = path.read_bytes()
        if path.parent.name == "objects":  # With a valid checksum, the change reaches the decoder.
            body = mutate_bytes(original[:-32], rng)
            path.write_bytes(body + hashlib.sha256(body).digest())
        else:
            path.write_bytes(mutate_bytes(original, rng))
        with suppress(ledger.LedgerError):
            assert hash_files(ledger.open(stored.folder).checkout(tmp_path / "out", revision)) == expected[revision]
            shutil.rmtree(tmp_path / "out")
            accepted_count += 1
        path.write_bytes(original)
    assert 0 < accepted_count < CASE_COUNT


def test_fuzzed_bundle(stored, tmp_path):
    rng, bundle, refused_count = random.Random(0), tmp_path / "history.bundle", 0
    original = bundle.read_bytes()
    with zipfile.ZipFile(bundle) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    for _ in range(CASE_COUNT):
        if rng.random() < 0.3:
            bundle.write_bytes(mutate_bytes(original, rng))
        else:
            with zipfile.ZipFile(bundle, "w") as archive:
                for name, data in members.items():
                    archive.writestr(name, mutate_bytes(data, rng) if name.startswith("manifests") else data)
        try:
            clone = ledger.clone(bundle, tmp_path / "clone")
        except (ledger.LedgerError, OSError):  # zipfile seeks to whatever offset the archive gives.
            refused_count += 1
        else:
            assert hash_files(clone.folder) == hash_files(stored.folder)
            shutil.rmtree(clone.folder)
    assert refused_count > CASE_COUNT // 2
