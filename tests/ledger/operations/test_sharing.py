import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import ledger
from ledger.core.signed import SignedDocument
from ledger.operations.patches import MAGIC, Patch
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    flip_bit,
    get_store_path,
    increment_tensors,
    make_low_rank,
    make_weights,
    run_command,
    save_checkpoint,
    switch_user,
)

PUBLISHED_FILES = {WEIGHTS_FILE, "config.json", ".ledger/ledger.db"}


@pytest.fixture
def with_private_data(edited):
    with edited.change("an edit") as change:
        change.update("d", make_low_rank())
        change.attach("summary", b"a secret fact")
    edited.cached("moments", "fingerprint", lambda: ({"c": np.ones(3)}, {}))
    return edited


@pytest.fixture
def key(tmp_path):
    (tmp_path / "key.pub").write_text(ledger.Keyring().export())
    return tmp_path / "key.pub"


def test_published_directory_verifies_and_holds_nothing_private(with_private_data, tmp_path, key):
    public = with_private_data.publish(tmp_path / "public")
    assert hash_files(public, everything=True).keys() == PUBLISHED_FILES and hash_files(public) == hash_files(
        with_private_data.folder
    )
    chain = (public / ".ledger" / "ledger.db").read_bytes()
    assert b"secret" not in chain and str(tmp_path).encode() not in chain
    assert "a secret fact" in run_command("log", with_private_data.folder).out
    with switch_user(tmp_path / "auditor"):
        assert (
            run_command("verify", public, "--key", key).code == 0
            and "an edit" in run_command("log", public, "--key", key).out
        )
        assert "no intact copy" in run_command("rollback", public, "--key", key).err
    increment_tensors(ledger.open(public), "a")
    ledger.open(public).rollback()
    assert hash_files(public) == hash_files(with_private_data.folder) and ledger.verify(public).ok


@pytest.mark.parametrize("tracked", [True, False])
def test_patch_turns_the_base_into_identical_bytes_on_another_machine(repository, tmp_path, key, tracked):
    base = repository.checkout(tmp_path / "base")
    increment_tensors(repository, "a")
    with repository.change("everything") as change:
        change.update("b", make_low_rank())
        change.put("new", np.arange(7))
        change.put("twin", make_weights()["c"])
        change.remove("d")
        change.write_file("config.json", b"{}")
    repository.export(patch := tmp_path / "edit.patch", 0)
    before = hash_files(base)
    with switch_user(tmp_path / "operator"):
        if tracked:
            ledger.init(base)
        assert "untrusted" in run_command("apply", base, patch).err and hash_files(base) == before
        assert ledger.apply(base, patch, [key]).kind == "apply" and hash_files(base) == hash_files(repository.folder)
        assert ledger.apply(base, patch, [key]) is None
        ledger.open(base).rollback()
        assert hash_files(base) == before and ledger.verify(base, deep=True).ok


def test_patch_of_low_rank_edits_carries_only_their_factors(tmp_path):
    repository = ledger.init(save_checkpoint(tmp_path / "large", make_weights(names="ab", shape=(512, 1024))))
    base = ledger.init(tmp_path / "base", repository.folder)
    for seed in range(3):
        with repository.change("edit") as change:
            change.update("a", make_low_rank((512, 1024), seed))
    assert repository.export(tmp_path / "patch", 0)["bytes"] < 3 * 6 * (512 + 1024) + 2000
    size = base.gc().store
    ledger.apply(base.folder, tmp_path / "patch")
    assert (
        hash_files(base.folder) == hash_files(repository.folder)
        and base.gc().store - size < 30_000
        and base.verify(deep=True).ok
    )


@pytest.fixture
def patch(repository, tmp_path):
    with repository.change("edit") as change:
        change.update("a", make_low_rank())
        change.write("b", make_weights(1)["b"])
    repository.export(tmp_path / "edit.patch")
    repository.rollback()
    return tmp_path / "edit.patch"


def test_patch_refuses_any_other_base(repository, patch, tmp_path):
    untracked = repository.checkout(tmp_path / "stranger")
    for directory in (untracked, repository.folder):
        flip_bit(directory / WEIGHTS_FILE, "h")
        before = hash_files(directory, everything=True)
        assert run_command("apply", directory, patch).code == 1 and hash_files(directory, everything=True) == before
    repository.commit("a tensor that the patch doesn't touch")
    assert (
        f"another base, which differs from this directory in {WEIGHTS_FILE}"
        in run_command("apply", repository.folder, patch).err
    )


def test_damaged_patch_is_refused(repository, patch):
    data, before = patch.read_bytes(), hash_files(repository.folder, everything=True)
    flipped = [data[:offset] + bytes([data[offset] ^ 4]) + data[offset + 1 :] for offset in range(0, len(data), 97)]
    for damaged in (*flipped, data[:-1], data + b"x", data[:100], b"", MAGIC + b"[" * 100_000):
        patch.write_bytes(damaged)
        with pytest.raises(ledger.LedgerError):
            ledger.apply(repository.folder, patch)
    assert hash_files(repository.folder, everything=True) == before


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda manifest: manifest["changes"][0].update(file="../outside"),
        lambda manifest: manifest["changes"][0].update(file=7),
        lambda manifest: manifest["changes"][0]["after"].update(dtype="F7"),
        lambda manifest: manifest["changes"][0]["after"].update(shape=["x"]),
        lambda manifest: manifest["changes"][0].update(after=0),
        lambda manifest: manifest["changes"][0].update(before=None, after=None, file=None),
        lambda manifest: manifest["changes"].pop(),
        lambda manifest: manifest["objects"][1].update({"for": manifest["objects"][0]["for"]}),
        lambda manifest: manifest["objects"][0].update(size=float(manifest["objects"][0]["size"]) + 0.5),
        lambda manifest: manifest.pop("state"),
    ],
)
def test_signed_patch_that_is_inconsistent_is_refused(repository, patch, corrupt):
    line, _, objects = patch.read_bytes().removeprefix(MAGIC).partition(b"\n")
    corrupt(manifest := json.loads(json.loads(line)["body"]))
    patch.write_bytes(
        MAGIC + SignedDocument.sign("patch", manifest, ledger.Keyring().load_signing_key()).to_text() + objects
    )
    before = hash_files(repository.folder)
    with pytest.raises(ledger.LedgerError):
        ledger.apply(repository.folder, patch)
    assert hash_files(repository.folder) == before and repository.verify(deep=True).ok


def test_patch_with_an_unknown_dtype_is_refused_as_it_is_read(patch):
    """Found by fuzzing with atheris: the size of such a tensor raised KeyError."""
    line, _, objects = patch.read_bytes().removeprefix(MAGIC).partition(b"\n")
    manifest = json.loads(json.loads(line)["body"].replace("F32", "G32", 1))
    patch.write_bytes(
        MAGIC + SignedDocument.sign("patch", manifest, ledger.Keyring().load_signing_key()).to_text() + objects
    )
    with pytest.raises(ledger.IntegrityError):
        Patch.read(patch, ledger.Keyring().list_trusted())


def run_model_signing(directory, public_key, *options):
    command = ["verify", "key", directory, "--signature", directory / "model.sig", "--public_key", public_key, *options]
    return subprocess.run([sys.executable, "-m", "model_signing", *command], capture_output=True, text=True)


def test_model_signing_accepts_our_signature_until_the_weights_change(sharded, tmp_path):
    for name in (".gitattributes", "sub/notes.txt", "sub.txt", "sub/.DS_Store", ".cache/x"):
        (sharded.folder / name).parent.mkdir(exist_ok=True)
        (sharded.folder / name).write_text(name)
    sharded.commit("side files")
    public_key = sharded.sign()["public_key"]
    sharded.tag("signed")
    result = run_model_signing(sharded.folder, public_key)
    assert result.returncode == 0, result.stderr
    assert sharded.verify().ok
    increment_tensors(sharded, "a")
    assert run_model_signing(sharded.folder, public_key).returncode == 1


def test_signature_with_a_given_key_holds_without_the_ledger(repository, tmp_path):
    key, pem = ec.generate_private_key(ec.SECP384R1()), serialization.Encoding.PEM
    (tmp_path / "ec.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    (tmp_path / "ec.pub").write_bytes(
        key.public_key().public_bytes(pem, serialization.PublicFormat.SubjectPublicKeyInfo)
    )
    repository.sign(tmp_path / "ec.pem")
    shutil.rmtree(repository.folder / ".ledger")
    assert run_model_signing(repository.folder, tmp_path / "ec.pub").returncode == 0


def test_damaged_directory_is_neither_signed_nor_published(repository, tmp_path, home):
    assert "ECDSA" in run_command("sign", repository.folder, "--private-key", home / "signing.pem").err
    flip_bit(repository.folder / WEIGHTS_FILE, "a")
    shutil.rmtree(get_store_path(repository.folder))
    assert run_command("sign", repository.folder).code == 1 and not (repository.folder / "model.sig").exists()
    assert (
        run_command("publish", repository.folder, "--out", tmp_path / "public").code == 1
        and not (tmp_path / "public").exists()
    )


def test_patch_needs_only_what_a_loader_reads_to_match(directory, tmp_path):
    for name in ("README.md", "pytorch_model.bin", "tokenizer.json"):
        (directory / name).write_text(name)
    repository = ledger.init(directory)
    recipient, patch = repository.checkout(tmp_path / "recipient"), tmp_path / "edit.patch"
    with repository.change("edit") as change:
        change.update("a", make_low_rank())
        change.write_file("README.md", b"edited")
    repository.export(patch)
    for name in ("README.md", "pytorch_model.bin"):
        (recipient / name).unlink()
    (recipient / "notes.txt").write_text("mine")
    for name in ("chat_template.jinja", "tokenizer.json"):
        (recipient / name).write_text("other")
        with pytest.raises(ledger.Refused, match=name):
            ledger.apply(recipient, patch)
        (recipient / name).unlink()
    shutil.copy(directory / "tokenizer.json", recipient)
    assert ledger.apply(recipient, patch).details["skipped"] == ["README.md", "pytorch_model.bin"]
    assert (recipient / WEIGHTS_FILE).read_bytes() == (directory / WEIGHTS_FILE).read_bytes()
    assert ledger.apply(recipient, patch) is None and ledger.verify(recipient, deep=True).ok
