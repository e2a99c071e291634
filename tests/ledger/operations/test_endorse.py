"""Revoking a key invalidates the records that it signed, and not the history."""

import json
from types import SimpleNamespace

import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger import second_verifier
from tests.ledger.helpers import WEIGHTS_FILE, flip_bit, get_finding_codes, increment_tensors, run_command, switch_user


@pytest.fixture
def leak(repository, tmp_path):
    """The leaked key signed record 2 of records 0 to 3. Its holder still trusts it."""
    owner = increment_tensors(repository, "a").key
    expected = hash_files(repository.folder)
    with switch_user(tmp_path / "thief"):
        ledger.Keyring().trust(owner)
        leaked = increment_tensors(repository, "b").key
    ledger.Keyring().trust(leaked, "colleague")
    increment_tensors(repository, "c")
    assert "colleague" in run_command("verify", repository.folder).out
    assert ledger.Keyring().revoke("colleague") == [leaked]
    return SimpleNamespace(owner=owner, leaked=leaked, revision_1=expected, thief=tmp_path / "thief")


def test_revocation_marks_records_and_keeps_earlier_revisions(repository, leak, tmp_path):
    assert get_finding_codes(repository.folder) == ["untrusted_key"]
    assert [row["revoked"] for row in json.loads(run_command("log", repository.folder, "--json").out)] == [
        False,
        False,
        True,
        False,
    ]
    assert run_command("log", repository.folder).out.count("REVOKED") == 1
    assert hash_files(repository.checkout(tmp_path / "one", 1)) == leak.revision_1
    assert [change.name for change in repository.diff(1, 2)] == ["b"]
    out = tmp_path / "out"
    actions = [
        lambda: repository.checkout(out, 2),
        lambda: repository.checkout(out),
        lambda: repository.publish(out),
        repository.rollback,
    ]
    for action in (*actions, repository.signed_head, lambda: repository.read("a"), lambda: repository.export(out)):
        with pytest.raises(ledger.IntegrityError, match="ledger endorse"):
            action()


def test_endorsement_returns_to_the_revision_and_verifies_for_an_auditor(repository, leak, tmp_path):
    assert run_command("endorse", repository.folder, "--rev", 1).code == 0 and repository.endorse(1) is None
    assert hash_files(repository.folder) == leak.revision_1 and repository.verify(deep=True).ok
    assert [record.number for record in repository.lineage()] == [1, 0]
    for revision in (2, 3):
        with pytest.raises(ledger.IntegrityError, match="ledger endorse"):
            repository.rollback(to=revision)
    assert repository.rollback().state == repository.record(0).state
    assert second_verifier.verify_directory(repository.folder, {leak.owner}) == 6
    with switch_user(tmp_path / "auditor"):
        ledger.Keyring().trust(leak.owner)
        assert repository.verify().ok and repository.verify().endorsed_keys == [leak.leaked]


def test_endorsing_the_head_keeps_every_revision(repository, leak):
    assert not repository.endorse(3).changes
    assert repository.rollback(to=2).state == repository.record(2).state and repository.verify(deep=True).ok


def test_endorsement_covers_no_later_record_and_no_tag(repository, leak):
    repository.endorse(1)
    repository.tag("release")
    with switch_user(leak.thief):
        increment_tensors(repository, "d")
        repository.tag("release", move=True)
    assert [finding.record for finding in repository.verify().findings] == [6]
    assert repository.tags() == {"release": 4}
    repository.endorse("release")
    assert repository.tags() == {"release": 4} and hash_files(repository.folder) == leak.revision_1
    with pytest.raises(ledger.IntegrityError, match="ledger endorse"):
        repository.state(2)


def test_leaked_key_cannot_endorse(repository, leak):
    with switch_user(leak.thief):
        ledger.Keyring().revoke(leak.owner)
        assert repository.endorse(3).key == leak.leaked
    assert get_finding_codes(repository.folder) == ["untrusted_key"]
    with pytest.raises(ledger.IntegrityError, match="ledger endorse"):
        repository.state()
    with pytest.raises(AssertionError):
        second_verifier.verify_directory(repository.folder, {leak.owner})


def test_endorsement_sets_unrecorded_changes_aside(repository, leak):
    flip_bit(repository.folder / WEIGHTS_FILE, "h")
    unrecorded = hash_files(repository.folder)[WEIGHTS_FILE]
    record = repository.endorse(1)
    assert hash_files(repository.folder) == leak.revision_1 and repository.verify(deep=True).ok
    assert hash_files(repository.salvaged(record)) == {WEIGHTS_FILE: unrecorded}


def test_own_leaked_key_loses_no_revision(edited):
    ledger.Keyring().rotate()
    ledger.Keyring().revoke(edited.record(0).key)
    edited.endorse(3)
    assert edited.rollback(to=0) and edited.verify(deep=True).ok


def test_endorse_refuses_without_a_revoked_key_or_with_an_unknown_one(edited, tmp_path):
    assert run_command("endorse", edited.folder, "--rev", 1).code == 2
    with switch_user(tmp_path / "stranger"), pytest.raises(ledger.IntegrityError, match="ledger key trust"):
        edited.endorse(1)


def test_lost_home_is_recovered_with_the_whole_fingerprint(edited, tmp_path):
    fingerprint = edited.head.key
    with switch_user(tmp_path / "new"):
        error = run_command("rollback", edited.folder).err
        assert fingerprint in error and "ledger key trust" in error
        result = run_command("key", "trust", fingerprint[:16])
        assert result.code == 2 and "64 digits" in result.err
        assert run_command("key", "trust", fingerprint, "--name", "a\nb").code == 2
        assert run_command("key", "trust", fingerprint.upper(), "--name", "old laptop").code == 0
        assert edited.rollback() and edited.verify().signer_names == {fingerprint: "old laptop"}


@pytest.mark.parametrize(("endorsed", "pruned", "codes"), [(2, [], ["object"]), (3, [1], [])])
def test_prune_of_a_leaked_key_counts_only_if_it_is_vouched_for(repository, tmp_path, endorsed, pruned, codes):
    for _ in range(2):
        owner = increment_tensors(repository, "a").key
    with switch_user(tmp_path / "thief"):
        ledger.Keyring().trust(owner)
        leaked = repository.prune(1).record.key
    ledger.Keyring().revoke(leaked)
    repository.endorse(endorsed)
    report = repository.verify(deep=True)
    assert (report.pruned_revisions, [finding.code for finding in report.findings]) == (pruned, codes)
