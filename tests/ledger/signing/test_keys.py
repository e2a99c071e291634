import json

import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import get_finding_codes, increment_tensors, run_command, switch_user


def test_key_is_made_on_first_use_outside_the_directory_and_private(repository, home):
    assert (home / "signing.pem").stat().st_mode & 0o777 == 0o600
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in repository.folder.rglob("*") if path.is_file())
    assert json.loads(run_command("key", "show", "--json").out)["keys"] == [
        {"id": repository.head.key, "standing": "signing", "name": None}
    ]
    assert "already" in run_command("key", "make").err


def test_home_inside_the_model_directory_is_refused(directory):
    with switch_user(directory / "keys"):
        assert "LEDGER_HOME" in run_command("init", directory).err
    assert not (directory / "keys").exists()


def test_several_signers_share_a_history_once_they_trust_each_other(repository, tmp_path):
    assert run_command("key", "export", "--out", tmp_path / "first.pub").code == 0
    with switch_user(tmp_path / "second"):
        (tmp_path / "second.pub").write_text(run_command("key", "export").out)
        assert get_finding_codes(repository.folder) == ["untrusted_key"]
        assert run_command("key", "trust", tmp_path / "first.pub").code == 0
        increment_tensors(repository, "a")
    assert (
        get_finding_codes(repository.folder) == ["untrusted_key"]
        and get_finding_codes(repository.folder, keys=[tmp_path / "second.pub"]) == []
    )
    assert run_command("rollback", repository.folder).code == 1
    ledger.Keyring().trust(tmp_path / "second.pub")
    repository.rollback()
    assert repository.verify().ok and len(repository.verify().signers) == 2


def test_rotation_keeps_earlier_records_valid_and_one_export_covers_both_keys(repository, tmp_path, home):
    old = (home / "signing.pem").read_bytes()
    assert run_command("key", "rotate").code == 0
    assert increment_tensors(repository, "a").key != repository.record(0).key and repository.verify().ok
    assert [path.read_bytes() for path in home.glob("own/*.pem")] == [old]
    (tmp_path / "keys.pub").write_text(ledger.Keyring().export())
    with switch_user(tmp_path / "auditor"):
        assert get_finding_codes(repository.folder, keys=[tmp_path / "keys.pub"]) == []


def test_revoked_key_is_accepted_nowhere(repository, directory, tmp_path):
    (key := tmp_path / "key.pub").write_text(ledger.Keyring().export())
    assert run_command("key", "revoke", repository.head.key[:8]).code == 0
    assert get_finding_codes(repository.folder, keys=[key]) == ["untrusted_key"]
    assert (
        "revoked" in run_command("key", "trust", key).err
        and "revoked" in run_command("init", tmp_path / "new", "--from", directory).err
    )


def test_history_with_a_revoked_key_far_back_takes_no_change(repository):
    ledger.Keyring().rotate()
    increment_tensors(repository, "a")
    ledger.Keyring().revoke(repository.record(0).key)
    with pytest.raises(ledger.IntegrityError, match="ledger endorse"):
        increment_tensors(repository, "b")


def test_backup_of_the_private_key_alone_is_enough(repository, home, tmp_path):
    (tmp_path / "new").mkdir()
    (home / "signing.pem").rename(tmp_path / "new" / "signing.pem")
    with switch_user(tmp_path / "new"):
        assert repository.verify().ok and increment_tensors(repository, "a").key == repository.record(0).key


def test_encrypted_key_signs_only_with_its_password_and_verifies_without(directory, home, monkeypatch):
    assert "LEDGER_KEY_PASSWORD" in run_command("key", "make", "--encrypt").err
    monkeypatch.setenv("LEDGER_KEY_PASSWORD", "right")
    assert run_command("key", "make", "--encrypt").code == 0 and b"ENCRYPTED" in (home / "signing.pem").read_bytes()
    repository = ledger.init(directory)
    before = hash_files(directory, everything=True)
    monkeypatch.setenv("LEDGER_KEY_PASSWORD", "wrong")
    assert "wrong password" in run_command("tag", directory, "v1").err
    monkeypatch.delenv("LEDGER_KEY_PASSWORD")
    assert (
        "LEDGER_KEY_PASSWORD" in run_command("tag", directory, "v1").err
        and "LEDGER_KEY_PASSWORD" in run_command("key", "rotate").err
    )
    assert (
        hash_files(directory, everything=True) == before
        and repository.verify().ok
        and "PUBLIC KEY" in run_command("key", "export").out
    )


@pytest.mark.parametrize("as_path", [True, False])
def test_key_from_the_environment_signs_and_is_not_saved(edited, home, tmp_path, monkeypatch, as_path):
    pem = home / "signing.pem"
    monkeypatch.setenv("LEDGER_KEY", str(pem) if as_path else pem.read_text())
    with switch_user(tmp_path / "runner"):
        assert edited.rollback().key == edited.record(0).key and edited.verify().ok
    assert [path.name for path in (tmp_path / "runner").iterdir()] == ["heads"]


@pytest.mark.parametrize("value", ["", "secret-but-not-a-key"])
def test_bad_key_from_ci_is_refused_and_not_echoed(directory, monkeypatch, value):
    monkeypatch.setenv("LEDGER_KEY", value)
    result = run_command("init", directory)
    assert result.code == 2 and "LEDGER_KEY" in result.err and "secret" not in result.err


def test_file_that_is_no_public_key_is_named(repository, home):
    for path in (home / "signing.pem", home / "absent.pub"):
        result = run_command("verify", repository.folder, "--key", path)
        assert result.code == 2 and path.name in result.err
