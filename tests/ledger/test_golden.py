"""Stored bytes and field names, which no refactoring may change. The format 1 digests are those of release 0.1.0."""

import hashlib
import json
import secrets
from datetime import UTC, datetime
from unittest import mock

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

import ledger
from ledger.core import signed
from ledger.storage import seals
from ledger.transaction import commit
from ledger.transaction.journal import Journal
from tests.ledger.helpers import get_store_path, increment_tensors, run_command

EXPECTED_DIGESTS = {
    1: {
        "patch": "f965caf56a4c904e20dcc16395510667f9d482a9bf71f73ff5fa7ea9652251d6",
        "head": "fb308da9780422f5d7da089335df93151db99fb7232c2798fce47737e3b89871",
        "seal": "f0faf17f7f9d41fabbd5f2b00435a28638d6cfac2eac9245e211b7b08fc8f772",
        "record": "40a396b11a6aff870461aeafa6b092bc375d8dfa8dcc2ae0618e066714f286f5",
        "state": "f96fd5571d9acb61a8b41ed38eb68061ab52705ada06ebfd58b6e23064eaae47",
        "weights": "224ebb30a816d3954966f3d5544f5001cadf41fde7845cf78fcf18011aed9ef3",
    },
    2: {
        "patch": "90dfe07a88529d29fa5003d18a40ad1671d5efd3b50b15d8f6ebb345c6a36a70",
        "head": "0e7352252e332702c9318355b4924ea63b06c51b506a6b262ef065a97c7c1aae",
        "seal": "bc74c7cc8bdcd8b697a2e53d2834a41836e4e79d434690722b3674c93288369d",
        "record": "b41942bbf632fb6060c0bc7e12d06f7509b83a92bc4c0fcce34a674eca9a9c18",
        "state": "f96fd5571d9acb61a8b41ed38eb68061ab52705ada06ebfd58b6e23064eaae47",
        "weights": "224ebb30a816d3954966f3d5544f5001cadf41fde7845cf78fcf18011aed9ef3",
    },
}


def compute_digests(root, version, monkeypatch):
    """Write a history with a fixed key, time and salt. The values are integers, so that no drift depends on BLAS."""
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    monkeypatch.setenv("LEDGER_KEY", Ed25519PrivateKey.from_private_bytes(bytes(32)).private_bytes(*encoding).decode())
    monkeypatch.setenv("LEDGER_AUTHOR", "author")
    monkeypatch.setattr(commit, "datetime", mock.Mock(now=lambda zone: datetime(2027, 1, 1, tzinfo=UTC)))
    monkeypatch.setattr(commit, "secrets", mock.Mock(secrets, token_bytes=bytes))
    for module in (signed, seals):
        monkeypatch.setattr(module, "FORMAT", version)
    values = np.arange(32 * 48, dtype="f4").reshape(32, 48)
    with ledger.create(root / "model", "create") as change:
        change.put("a", values)
        change.put("b", values + 1)
        change.write_file("config.json", b"{}")
    repository = ledger.open(root / "model")
    factors = (part for count in (32, 48) for part in (np.ones((count, 1), "i2"), np.full(count, 2, "f4")))
    with repository.change("update", kind="edit", details={"seed": 0}) as change:
        change.update("a", ledger.LowRank(*factors))
        change.attach("summary", b"private")
    repository.export(root / "patch")
    with repository.change("assemble") as change:
        change.assemble(
            "c", [ledger.Part(repository.source("a"), [1, 0]), ledger.Part(repository.source("b", 0), [2])], 0
        )
        change.remove("b")
    repository.tag("v1")
    repository.rollback(to=0)
    stored = {
        "patch": (root / "patch").read_bytes(),
        "head": repository.signed_head(),
        "seal": ledger.seal({"x": values}, repository.state().fingerprint(), {"tokens": 3}),
    }
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in stored.items()}
    # The newest record's digest covers every earlier record.
    return digests | {
        "record": repository.head.digest,
        "state": repository.state(2).digest,
        "weights": repository.state(2).fingerprint(),
    }


@pytest.mark.parametrize("version", [1, 2])
def test_same_history_has_the_same_bytes(tmp_path, monkeypatch, version):
    assert compute_digests(tmp_path, version, monkeypatch) == EXPECTED_DIGESTS[version]


def test_fields_of_an_intent(repository, monkeypatch):
    intents, withdraw = [], Journal.withdraw_files

    def read_intent(journal, intent):
        intents.append(json.loads((get_store_path(repository.folder) / "work/intent.json").read_text()))
        withdraw(journal, intent)

    monkeypatch.setattr(Journal, "withdraw_files", read_intent)
    increment_tensors(repository, "a")
    assert list(intents[0]) == ["number", "digest", "moves", "atomic", "salvage"]
    assert list(intents[0]["moves"][0]) == ["path", "action", "undo"] and intents[0]["moves"][0]["action"] == "write"


def test_fields_of_an_object_and_of_a_remembered_head(repository, home):
    data = (
        get_store_path(repository.folder) / "objects" / increment_tensors(repository, "a").tensors[0].after.sha256
    ).read_bytes()
    description = json.loads(data[-40 - int.from_bytes(data[-40:-32], "little") : -40])
    assert list(description) == ["codec", "size", "base", "dtype", "frames", "coded"]
    assert description["codec"] == "differences"
    assert list(json.loads(next(home.glob("heads/*")).read_text())) == ["first", "number", "digest", "signers"]


def test_fields_of_an_endorsement_and_of_the_store(repository, home):
    with repository.change("remove") as change:
        change.remove_file("config.json")
    revoked = repository.head.key
    ledger.Keyring().rotate()
    ledger.Keyring().revoke(revoked)
    record = repository.endorse(1)
    assert (record.kind, record.details) == ("endorse", {"to": 1, "keys": [revoked]})
    assert {path.name for path in get_store_path(repository.folder).iterdir()} == {
        ".git",
        "modes.json",
        "objects",
        "packs",
        "records",
    }
    assert (
        get_store_path(repository.folder) / f"records/2-{record.digest}.json"
    ).read_bytes() == record.signed.to_text()
    assert {path.name for path in home.iterdir()} == {"heads", "own", "revoked", "signing.pem", "signing.pub"}


def test_json_keys_of_the_commands(repository):
    def run_json(*arguments):
        return json.loads(run_command(*arguments, "--json").out)

    (repository.folder / "extra").touch()
    status = run_json("status", repository.folder)
    assert list(status) == ["clean", "revision", "changes", "store_exposed"]
    assert list(status["changes"][0]) == ["code", "message", "record", "file", "tensor"]
    assert list(run_json("key", "show")["keys"][0]) == ["id", "standing", "name"]
    assert list(run_json("gc", repository.folder)) == ["freed", "store", "database", "salvage"]
    assert list(run_json("verify", repository.folder)) == [
        *("ok", "findings", "records", "head", "files", "tensors", "bytes", "signers", "heads_compared", "deep"),
        *("unchecked", "signer_names", "endorsed_keys", "has_store", "unrestorable_revision"),
        *("pruned_revisions", "store_exposed"),
    ]
