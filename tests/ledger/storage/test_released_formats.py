"""What a release stored must open for ever. The archives in formats/ are never written again."""

import json
import tarfile
from pathlib import Path

import pytest
import rfc8785
from cryptography.exceptions import InvalidSignature

import ledger
from tests.checksums import hash_files
from tests.ledger import second_verifier
from tests.ledger.helpers import WEIGHTS_FILE, execute_sql, flip_bit, increment_tensors, make_weights, save_checkpoint

FORMATS_DIRECTORY = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=sorted(FORMATS_DIRECTORY.glob("*.tar.gz")), ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    ledger.Keyring().trust(tmp_path / "key.pub")
    return ledger.open(tmp_path / "model")


def test_stored_ledger_verifies_and_rebuilds_every_revision(stored, tmp_path):
    assert stored.verify(deep=True, head=tmp_path / "head.json").ok
    for number, expected in enumerate(json.loads((tmp_path / "sums.json").read_text())):
        if expected is not None:  # None marks a pruned revision.
            stored.rollback(to=number)
            assert hash_files(stored.folder) == expected
    assert stored.attachment(stored.record("edited"), "summary") == b"a private note"
    assert increment_tensors(stored, "a").number > number and stored.verify(deep=True).ok


def test_stored_patch_and_seal_still_open(stored, tmp_path):
    stored.rollback(to=0)
    assert ledger.apply(stored.folder, tmp_path / "edit.patch").state == stored.record(3).state
    assert ledger.unseal((tmp_path / "value.seal").read_bytes(), stored.state(0).fingerprint()).meta == {"tokens": 3}
    assert stored.verify(deep=True).ok


@pytest.mark.parametrize("stored", [FORMATS_DIRECTORY / "2.tar.gz"], indirect=True)
def test_stored_bundle_still_clones(stored, tmp_path):
    clone = ledger.clone(tmp_path / "history.bundle", tmp_path / "clone", facts=True, head=tmp_path / "head.json")
    assert hash_files(clone.folder) == hash_files(stored.folder)
    assert clone.attachment(clone.record("edited"), "summary") == b"a private note"
    assert clone.verify(deep=True).ok


def test_format_page_is_enough_to_verify(edited):
    save_checkpoint(
        edited.folder,
        make_weights() | {"层\n\U0001f600": make_weights()["a"], "层\n\uffff": make_weights()["b"]},
        shards=2,
    )
    edited.commit("re-sharded")
    edited.rollback(to=2)
    edited.tag("v1")
    trusted = {edited.head.key}
    assert second_verifier.verify_directory(edited.folder, trusted) == 7
    with pytest.raises(AssertionError):
        second_verifier.verify_directory(edited.folder, set())
    flip_bit(edited.folder / WEIGHTS_FILE, "a")
    with pytest.raises(AssertionError):
        second_verifier.verify_directory(edited.folder, trusted)
    execute_sql(edited.folder, "UPDATE records SET body = replace(body, 'bump', 'lump')")
    with pytest.raises(InvalidSignature):
        second_verifier.verify_directory(edited.folder, trusted)


def test_entries_and_records_are_rfc_8785(repository):
    with repository.change('é\x7f"', details={"small": 1e-7, "\U0001f600": 1.0, "\uffff": 2}) as change:
        change.put('é"\\😀', make_weights()["a"])
    for text in (repository.state().files[WEIGHTS_FILE].entry, repository.head.signed.body):
        assert rfc8785.dumps(json.loads(text)) == text


def test_new_database_has_the_schema_of_the_released_ones(stored, tmp_path):
    def read_schema(repository):
        rows = execute_sql(repository.folder, "SELECT type, name, tbl_name, coalesce(sql, '') FROM sqlite_master")
        return [(*row[:3], row[3].split()) for row in rows]

    assert read_schema(ledger.init(save_checkpoint(tmp_path / "new", make_weights()))) == read_schema(stored)
