"""Each kind of damage to a remote is named, and leaves the directory as it was."""

import json
import os
import shutil

import pytest

import ledger
from ledger.core.segments import Blob
from ledger.remotes import download, manifests
from ledger.storage.objects.codecs import encode_planes
from ledger.utils.content import Bytes
from tests.ledger.helpers import flip_bit, increment_tensors, make_weights, run_command, save_checkpoint, switch_user
from tests.ledger.remotes.helpers import edit_manifest, list_manifests, replace_object, take_snapshot


@pytest.fixture
def moved(team):
    """Bob has pushed records 1 and 2, which Alice lacks."""
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "a")
        team.digest = increment_tensors(theirs, "b").tensors[0].after.sha256
    return team


def assert_refused(team, pattern, error=ledger.IntegrityError):
    expected, target = take_snapshot(team.ours), team.url.with_name("clone")
    with pytest.raises(error, match=pattern):
        team.ours.pull(team.url)
    with pytest.raises(error, match=pattern):
        ledger.clone(team.url, target)
    assert take_snapshot(team.ours) == expected and team.ours.verify(deep=True).ok
    assert not list(target.parent.glob("*clone"))


def encode_bytes(data):
    return encode_planes(Blob("name", len(data), ledger.compute_sha256(data), False), Bytes(data))


def locate_chunk(team, pack_index):
    pack = json.loads(list_manifests(team.url)[-1].read_bytes())["packs"][pack_index]
    return team.url / "chunks" / pack["chunks"][0][0]


@pytest.mark.parametrize("pack_index", [0, 1], ids=["tensors", "records"])
def test_flipped_bit_is_named_and_a_push_repairs_it(moved, pack_index):
    chunk = locate_chunk(moved, pack_index)
    flip_bit(chunk, offset=50)
    assert_refused(moved, chunk.name)
    chunk.unlink()
    assert_refused(moved, "lacks tensor|record 1 is missing|record 2 is missing")
    with moved.push_as_bob():
        pass
    assert moved.ours.pull(moved.url).records == 2


def test_well_formed_object_with_other_bytes(moved):
    replace_object(moved.url, moved.digest, encode_bytes(bytes(32 * 48 * 4)))
    assert_refused(moved, f"tensor b .* {moved.digest[:12]}")


def test_object_that_decodes_to_more_than_its_signed_size(moved):
    replace_object(moved.url, moved.digest, encode_bytes(bytes(1 << 22)))
    assert_refused(moved, f"{1 << 22} bytes; the limit is {32 * 48 * 4}")


def test_oversized_object_is_not_read(moved):
    replace_object(moved.url, moved.digest, [bytes(1 << 21)])
    assert_refused(moved, f"{1 << 21} bytes; the limit")


def test_base_that_no_record_names(moved):
    junk = bytes(32 * 48 * 4)
    replace_object(moved.url, moved.digest, [b"delta"], base=ledger.compute_sha256(junk))
    replace_object(moved.url, ledger.compute_sha256(junk), encode_bytes(junk))
    assert_refused(moved, "no record names")


def test_altered_record(moved):
    with moved.switch_to_bob():
        record = moved.theirs.record(1)
    replace_object(moved.url, record.digest, encode_bytes(record.signed.body.replace(b"bump a", b"bump z")))
    assert_refused(moved, "record 1")


MANIFEST_EDITS = {
    "signature": (lambda manifest: manifest["records"][0].__setitem__(1, "0" * 128), "record 1"),
    "reordered": (lambda manifest: manifest["records"].reverse(), "record"),
    "removed": (lambda manifest: manifest["records"].pop(0), "record"),
    "repeated": (lambda manifest: manifest["records"].append(manifest["records"][-1]), "record"),
    "path": (lambda manifest: manifest["packs"][0]["chunks"][0].__setitem__(0, "../../model"), "00000001.json"),
    "size": (lambda manifest: manifest["packs"][0]["objects"][0].__setitem__(1, 1 << 60), "00000001.json"),
    "cycle": (lambda manifest: (entry := manifest["packs"][0]["objects"][0]).__setitem__(2, entry[0]), "tensor a"),
    "field": (lambda manifest: manifest.pop("packs"), "00000001.json"),
}


@pytest.mark.parametrize("name", MANIFEST_EDITS)
def test_altered_manifest(moved, name):
    edit, pattern = MANIFEST_EDITS[name]
    with edit_manifest(moved.url) as manifest:
        edit(manifest)
    assert_refused(moved, pattern)


def test_newer_format(moved):
    list_manifests(moved.url)[-1].write_text('{"format": 99}')
    assert_refused(moved, "99", ledger.FormatError)


def test_missing_manifest(moved):
    list_manifests(moved.url)[0].unlink()
    assert_refused(moved, "00000000.json")


def test_pipe_in_place_of_a_chunk_is_never_opened(moved):
    locate_chunk(moved, 0).unlink()
    os.mkfifo(locate_chunk(moved, 0))
    assert_refused(moved, "lacks tensor")


@pytest.mark.parametrize(("module", "limit"), [(manifests, "MAX_INDEX_SIZE"), (download, "MAX_RECORD_SIZE")])
def test_size_limits(moved, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 100)
    assert_refused(moved, "the limit is 100")


def test_untrusted_and_revoked_signers(moved, tmp_path):
    with switch_user(tmp_path / "stranger"), pytest.raises(ledger.IntegrityError, match=moved.their_key):
        ledger.clone(moved.url, tmp_path / "copy")
    ledger.Keyring().revoke(moved.their_key)
    assert_refused(moved, moved.their_key)


def test_trusted_head_does_not_vouch_for_earlier_signers(moved, tmp_path):
    with switch_user(tmp_path / "stranger"), pytest.raises(ledger.IntegrityError, match=moved.our_key):
        ledger.Keyring().trust(moved.their_key)
        ledger.clone(moved.url, tmp_path / "copy")


def test_pull_brings_an_endorsement(moved, tmp_path):
    moved.ours.pull(moved.url)
    second = ledger.clone(moved.url, tmp_path / "second")
    ledger.Keyring().revoke(moved.their_key)
    moved.ours.endorse(1)
    moved.ours.push(moved.url)
    assert not second.verify().ok
    second.pull(moved.url)
    assert second.verify().ok and ledger.clone(moved.url, tmp_path / "third").verify().ok


def test_rolled_back_remote_is_named(moved):
    moved.ours.pull(moved.url)
    list_manifests(moved.url)[-1].unlink()
    assert_refused(moved, f"{moved.url} was rolled back.* ends at record 0")
    result = run_command("push", moved.ours.folder, moved.url)
    assert result.code == 1 and "rolled back" in result.err
    assert moved.ours.pull(moved.url, accept=True).ahead == 2
    assert moved.ours.push(moved.url).records == 2


def test_rewritten_remote_is_named(team, tmp_path):
    fork = ledger.clone(team.url, tmp_path / "fork")
    increment_tensors(team.ours, "a")
    team.ours.push(team.url)
    list_manifests(team.url)[-1].unlink()
    with team.switch_to_bob():
        increment_tensors(fork, "b")
        fork.push(team.url)
    assert_refused(team, "rolled back.* rewritten")


def test_emptied_remote_is_named(team):
    shutil.rmtree(team.url)
    with pytest.raises(ledger.IntegrityError, match="rolled back"):
        team.ours.push(team.url)
    assert run_command("push", team.ours.folder, team.url, "--accept").code == 0


def test_signed_head_detects_a_rollback_on_a_new_machine(moved, tmp_path):
    with moved.switch_to_bob():
        moved.theirs.signed_head(tmp_path / "head.json")
    ledger.clone(moved.url, tmp_path / "whole", head=tmp_path / "head.json")
    list_manifests(moved.url)[-1].unlink()
    with pytest.raises(ledger.IntegrityError, match="truncated"):
        ledger.clone(moved.url, tmp_path / "copy", head=tmp_path / "head.json", accept=True)


def test_another_ledger(team, tmp_path):
    other = ledger.init(save_checkpoint(tmp_path / "other", make_weights(1)))
    for operation in (other.push, other.pull):
        with pytest.raises(ledger.Refused, match="another ledger"):
            operation(team.url)
