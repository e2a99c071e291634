"""One test for each kind of tampering. Each requires exactly its diagnosis."""

import json
import os
import shutil

import pytest
import rfc8785

import ledger
from ledger.core.signed import SignedDocument
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    execute_sql,
    flip_bit,
    get_finding_codes,
    increment_tensors,
    load_checkpoint,
    make_weights,
    run_command,
    save_checkpoint,
    switch_user,
)


def get_only_finding(repository, **options):
    (finding,) = repository.verify(**options).findings
    return finding


def resign_record(repository, number, **fields):
    """Replace a record with one that the user's own key signed."""
    body = rfc8785.dumps(json.loads(repository.record(number).signed.body) | fields)
    signed = SignedDocument(body, ledger.Keyring().load_signing_key().sign(body).hex())
    row = body.decode(), signed.digest, signed.signature, number
    execute_sql(repository.folder, "UPDATE records SET body = ?, digest = ?, signature = ? WHERE number = ?", *row)


def test_untouched_directory_verifies_and_is_not_written_to(edited):
    def read_mtimes():
        return {path: path.stat().st_mtime_ns for path in [edited.folder, *edited.folder.rglob("*")]}

    before = read_mtimes()
    report = edited.verify(deep=True)
    assert report.ok and (report.records, report.tensors, report.heads_compared) == (4, 8, ["remembered"])
    assert read_mtimes() == before


def test_flipped_bit_in_a_tensor_is_named_whatever_the_timestamps_say(edited):
    path = edited.folder / WEIGHTS_FILE
    status = path.stat()
    assert edited.verify().ok
    flip_bit(path, "f", 77)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (get_only_finding(edited).code, get_only_finding(edited).tensor) == ("tensor_changed", "f")


def test_every_flipped_bit_in_a_header_is_found(tmp_path):
    repository = ledger.init(save_checkpoint(tmp_path / "small", make_weights(names="a"), metadata={"k": "v"}))
    for offset in range(repository.state().files[WEIGHTS_FILE].blob.size):
        flip_bit(repository.folder / WEIGHTS_FILE, offset=offset)
        assert {finding.file for finding in repository.verify().findings} == {WEIGHTS_FILE}
        flip_bit(repository.folder / WEIGHTS_FILE, offset=offset)


def test_changed_side_file_is_named(repository):
    flip_bit(repository.folder / "config.json", offset=3)
    assert (get_only_finding(repository).code, get_only_finding(repository).file) == ("file_changed", "config.json")


def test_swapped_tensors_are_named(repository):
    save_checkpoint(repository.folder, make_weights() | {"a": make_weights()["b"], "b": make_weights()["a"]})
    findings = repository.verify().findings
    assert [finding.tensor for finding in findings] == ["a", "b"] and "bytes of b" in findings[0].message


def test_renamed_tensor_is_named(repository):
    tensors = make_weights()
    tensors["z"] = tensors.pop("h")
    save_checkpoint(repository.folder, tensors)
    findings = repository.verify().findings
    assert [(f.code, f.tensor) for f in findings] == [
        ("header_changed", None),
        ("tensor_missing", "h"),
        ("tensor_extra", "z"),
    ]
    assert "bytes of h" in findings[2].message


def test_reshaped_tensor_is_named(repository):
    save_checkpoint(repository.folder, make_weights() | {"a": make_weights()["a"].reshape(48, 32)})
    assert get_finding_codes(repository.folder) == ["header_changed", "tensor_reshaped"]


@pytest.mark.parametrize(
    "name", ["adapter_config.json", "pytorch_model.bin", "x.safetensors", "sub/.cache/x", ".hidden"]
)
def test_added_file_is_named(repository, name):
    (repository.folder / name).parent.mkdir(parents=True, exist_ok=True)
    (repository.folder / name).write_text("{}")
    assert (get_only_finding(repository).code, get_only_finding(repository).file) == ("file_extra", name)


def test_added_pipe_or_linked_directory_is_named_and_not_opened(repository, tmp_path):
    os.mkfifo(repository.folder / "pipe")
    (repository.folder / "linked").symlink_to(tmp_path)
    assert [(f.code, f.file) for f in repository.verify().findings] == [
        ("file_extra", "linked"),
        ("file_extra", "pipe"),
    ]


def test_metadata_of_other_tools_is_no_finding(repository):
    for name in (".git/HEAD", ".cache/huggingface/x", ".DS_Store", "sub/.DS_Store"):
        (repository.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (repository.folder / name).write_text("x")
    assert repository.verify().ok


def test_removed_shard_is_named(sharded):
    (sharded.folder / "model-00002-of-00002.safetensors").unlink()
    assert (get_only_finding(sharded).code, get_only_finding(sharded).file) == (
        "file_missing",
        "model-00002-of-00002.safetensors",
    )


@pytest.mark.parametrize(
    "alter", ["{0} || ' '", "upper({0})", "substr({0}, 2)", "x'ff'", "CAST({0} AS BLOB)", "7", "''"]
)
def test_every_value_in_the_database_is_covered(edited, alter):
    database = edited.folder / ".ledger" / "ledger.db"
    pristine, cells = database.read_bytes(), 0
    for (table,) in execute_sql(edited.folder, "SELECT name FROM sqlite_master WHERE type = 'table'"):
        for (column,) in execute_sql(edited.folder, "SELECT name FROM pragma_table_info(?)", table):
            for (row,) in execute_sql(edited.folder, f"SELECT rowid FROM {table}"):
                value = "number + 10" if column == "number" else alter.format(column)
                execute_sql(edited.folder, f"UPDATE {table} SET {column} = {value} WHERE rowid = {row}")
                assert not edited.verify().ok, (table, column, row)
                database.write_bytes(pristine)
                cells += 1
    assert cells == 4 * 4 + 2 * 2 + 1 and edited.verify().ok


def test_altered_record_is_named_and_not_shown(edited):
    execute_sql(edited.folder, "UPDATE records SET body = replace(body, 'bump b', 'honest') WHERE number = 2")
    assert [(f.code, f.record) for f in edited.verify().findings] == [("record_altered", 2)]
    for read in (edited.log, lambda: edited.blame("b"), lambda: edited.rollback(to=1), edited.sign, edited.signed_head):
        with pytest.raises(ledger.IntegrityError, match="record 2"):
            read()


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE notes (x)",
        "ALTER TABLE records ADD COLUMN x",
        "DROP TABLE files",
        "ALTER TABLE records ADD COLUMN x AS (1)",
        "CREATE UNIQUE INDEX i ON records (digest)",
    ],
)
def test_altered_schema_is_named(edited, statement):
    execute_sql(edited.folder, statement)
    assert get_only_finding(edited).code == "database"


def test_restore_makes_the_table_of_files_again(edited):
    execute_sql(edited.folder, "DELETE FROM files WHERE path = 'config.json'")
    assert "ledger restore" in get_only_finding(edited).message
    assert edited.restore().details["files"] == [".ledger/ledger.db"] and edited.verify(deep=True).ok


def test_database_that_was_switched_to_wal_is_not_written_beside(edited):
    execute_sql(edited.folder, "PRAGMA journal_mode = WAL")
    before = hash_files(edited.folder, everything=True)
    assert ledger.verify(edited.folder).ok and hash_files(edited.folder, everything=True) == before


@pytest.mark.parametrize("content", [b"", b"not a database" * 100, None])
def test_destroyed_database_is_a_finding(edited, content):
    path = edited.folder / ".ledger" / "ledger.db"
    path.unlink() if content is None else path.write_bytes(content)
    assert get_only_finding(edited).code == "database" and run_command("log", edited.folder).code == 1


@pytest.mark.parametrize("number", [0, 2])
def test_deleted_record_is_named(edited, number):
    execute_sql(edited.folder, "DELETE FROM records WHERE number = ?", number)
    assert (get_only_finding(edited).code, get_only_finding(edited).record) == ("record_missing", number)


def test_deleted_record_is_named_after_renumbering(edited):
    execute_sql(edited.folder, "DELETE FROM records WHERE number = 2")
    execute_sql(edited.folder, "UPDATE records SET number = 2 WHERE number = 3")
    assert get_finding_codes(edited.folder)[0] == "record_misplaced" and edited.verify().findings[0].record == 2


def test_reordered_records_are_named(edited):
    for old, new in ((1, 9), (2, 1), (9, 2)):
        execute_sql(edited.folder, "UPDATE records SET number = ? WHERE number = ?", new, old)
    assert [(f.code, f.record) for f in edited.verify().findings] == [("record_misplaced", 1), ("record_misplaced", 2)]


def test_replayed_record_is_named(edited):
    execute_sql(edited.folder, "INSERT INTO records SELECT 4, digest, body, signature FROM records WHERE number = 1")
    assert (get_only_finding(edited).code, get_only_finding(edited).record) == ("record_misplaced", 4)


def test_record_from_a_fork_by_the_same_signer_is_named(edited, tmp_path):
    fork = ledger.open(shutil.copytree(edited.folder, tmp_path / "fork"))
    for repository, name in ((edited, "d"), (edited, "e"), (fork, "f")):
        increment_tensors(repository, name)
    row = execute_sql(fork.folder, "SELECT digest, body, signature FROM records WHERE number = 4")[0]
    execute_sql(edited.folder, "UPDATE records SET digest = ?, body = ?, signature = ? WHERE number = 4", *row)
    assert (get_only_finding(edited).code, get_only_finding(edited).record) == ("record_misplaced", 5)


@pytest.fixture
def truncated(edited, tmp_path):
    """Record 4 is cut off and the weights are put back to match. Its signed head is in head.json."""
    backup = shutil.copytree(edited.folder, tmp_path / "backup")
    increment_tensors(edited, "d")
    edited.signed_head(tmp_path / "head.json")
    shutil.rmtree(edited.folder)
    backup.rename(edited.folder)
    return edited


def test_truncation_is_caught_by_the_remembered_head_until_it_is_accepted(truncated):
    assert get_only_finding(truncated).code == "head"
    with pytest.raises(ledger.IntegrityError, match="ledger head --accept"):
        increment_tensors(truncated, "e")
    assert run_command("head", truncated.folder, "--accept").code == 0
    assert increment_tensors(truncated, "e").number == 4 and truncated.verify().ok


def test_truncation_is_caught_on_another_machine_by_a_signed_head(truncated, tmp_path):
    (key := tmp_path / "key.pub").write_text(ledger.Keyring().export())
    with switch_user(tmp_path / "auditor"):
        without_head = run_command("verify", truncated.folder, "--key", key)
        assert without_head.code == 0 and "no head to compare with" in without_head.out
        with_head = run_command("verify", truncated.folder, "--key", key, "--head", tmp_path / "head.json")
        assert with_head.code == 1 and "was truncated" in with_head.out


def test_rewritten_tail_is_caught_by_a_signed_head(truncated, tmp_path):
    truncated.accept_head()
    increment_tensors(truncated, "e")
    assert "rewritten" in get_only_finding(truncated, head=tmp_path / "head.json").message


def test_history_may_grow_past_a_signed_head_but_the_head_may_not_be_altered(edited, tmp_path):
    edited.signed_head(head := tmp_path / "head.json")
    increment_tensors(edited, "d")
    assert edited.verify(head=head).heads_compared == ["remembered", "given"] and edited.verify(head=head).ok
    head.write_text(head.read_text().replace('number\\":3', 'number\\":2'))
    assert get_only_finding(edited, head=head).code == "head"


def test_resigned_history_is_untrusted_and_nothing_is_signed_on_top(edited, tmp_path):
    shutil.rmtree(edited.folder / ".ledger")
    save_checkpoint(edited.folder, make_weights(1))
    with switch_user(tmp_path / "forger"):
        ledger.init(edited.folder)
        (edited.folder / ".ledger" / "key.pub").write_text(ledger.Keyring().export())
    assert get_finding_codes(edited.folder) == ["untrusted_key", "head"]
    before = hash_files(edited.folder, everything=True)
    for action in (
        lambda: increment_tensors(edited, "a"),
        edited.rollback,
        edited.restore,
        edited.accept_head,
        edited.signed_head,
    ):
        with pytest.raises(ledger.IntegrityError, match="ledger key trust"):
            action()
    assert hash_files(edited.folder, everything=True) == before


def test_format_version_that_no_signature_backs_is_tampering(edited):
    execute_sql(edited.folder, "UPDATE alembic_version SET version_num = 'format_3'")
    result = run_command("verify", edited.folder)
    assert result.code == 1 and "format_3" in result.out


def test_newer_format_is_refused_by_name(edited):
    resign_record(edited, 3, format=3, tensors="laid out in some new way")
    execute_sql(edited.folder, "UPDATE alembic_version SET version_num = 'format_3'")
    for command in ("verify", "log", "rollback"):
        result = run_command(command, edited.folder)
        assert result.code == 2 and "version 3" in result.err


def test_signed_record_that_is_inconsistent_is_invalid(edited):
    resign_record(edited, 3, tensors=[])
    assert get_finding_codes(edited.folder)[0] == "record_invalid"


@pytest.mark.parametrize("provenance", [{}, {"drift": {"type": "bytes"}, "certificate": {"axis": None, "parts": []}}])
def test_tensor_has_exactly_one_provenance(edited, provenance):
    resign_record(edited, 3, tensors=[edited.head.tensors[0].to_json() | {"provenance": provenance}])
    assert get_finding_codes(edited.folder)[0] == "record_misplaced"


def test_recorded_path_cannot_lead_outside_the_directory(edited):
    after = {"size": 0, "sha256": "0" * 64, "header": False}
    escape = {"file": "../out", "before": None, "after": after, "provenance": {"drift": {"type": "created"}}}
    resign_record(edited, 3, files=[escape])
    assert get_finding_codes(edited.folder)[0] == "record_invalid"


def test_linked_directory_is_never_written_through(repository, tmp_path):
    with repository.change("x") as change:
        change.write_file("sub/note", b"one")
    with repository.change("y") as change:
        change.write_file("sub/note", b"two")
    (repository.folder / "sub").rename(tmp_path / "elsewhere")
    (repository.folder / "sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(ledger.IntegrityError):
        repository.rollback()
    repository.restore()
    repository.rollback()
    assert (
        (tmp_path / "elsewhere" / "note").read_bytes() == b"two"
        and load_checkpoint(repository.folder)
        and repository.verify().ok
    )
