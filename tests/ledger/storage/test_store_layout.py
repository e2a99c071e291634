"""The store survives backups and git, stays out of uploads, and migrates from format 1."""

import itertools
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import pytest
from huggingface_hub import HfApi
from huggingface_hub.utils import DEFAULT_IGNORE_PATTERNS
from pathspec import GitIgnoreSpec

import ledger
from tests.checksums import hash_files
from tests.ledger import second_verifier
from tests.ledger.crashes import kill_at_step
from tests.ledger.helpers import (
    execute_sql,
    get_store_path,
    increment_tensors,
    make_weights,
    run_command,
    save_checkpoint,
    switch_user,
)

IGNORE_LINES = [b"/.ledger/store/", b"/.ledger/store/**"]
PUBLIC_FILES = {".gitignore", ".ledger/ledger.db", ".ledger/lock", "config.json", "model.safetensors"}


def run_git(directory, *arguments):
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.run(command, cwd=directory, env=environment, check=True, capture_output=True, text=True).stdout


def list_git_files(directory):
    run_git(directory, "init")
    run_git(directory, "add", "-A")
    return set(run_git(directory, "ls-files").split())


def list_uploaded_files(directory):
    """The client's own selection, less what the root .gitignore excludes: the Hub applies that on its side."""
    additions = HfApi()._prepare_upload_folder_additions(directory, "", ignore_patterns=DEFAULT_IGNORE_PATTERNS)
    paths = {addition.path_in_repo for addition in additions}
    patterns = (directory / ".gitignore").read_text().splitlines() if ".gitignore" in paths else []
    return paths - set(GitIgnoreSpec.from_lines(patterns).match_files(paths))


def remove_database(repository):
    (repository.folder / ".ledger/ledger.db").unlink()


@pytest.fixture
def format_1(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats/1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    ledger.Keyring().trust(tmp_path / "key.pub")
    return ledger.open(tmp_path / "model")


@pytest.mark.parametrize("own_text", [None, b"*.log", b"*.log\r\n", b"/.ledger/store/\n!/.ledger/**\n"])
def test_neither_git_nor_an_upload_takes_the_store(directory, own_text):
    if own_text is not None:
        (directory / ".gitignore").write_bytes(own_text)
    repository = ledger.init(directory)
    increment_tensors(repository, "a")
    repository.rollback()
    text = (directory / ".gitignore").read_bytes()
    assert text.startswith(own_text or b"") and text.removeprefix(own_text or b"").split() == IGNORE_LINES
    assert list_uploaded_files(directory) == list_git_files(directory) == PUBLIC_FILES
    assert repository.verify(deep=True).ok


@pytest.mark.parametrize("command", [["recover"], ["head", "--accept"], ["gc"], ["rollback"]])
def test_backup_without_vcs_files_is_whole_and_is_guarded_again(edited, tmp_path, command):
    (restored := tmp_path / "restored").mkdir()
    backup = subprocess.run(["tar", "-c", "--exclude-vcs", "."], cwd=edited.folder, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], cwd=restored, input=backup.stdout, check=True)
    report = ledger.verify(restored, deep=True)
    assert report.ok and report.store_exposed and ledger.open(restored).status().store_exposed
    assert run_command(*command, restored).code == 0 and not ledger.verify(restored).store_exposed
    assert list_uploaded_files(restored) == list_git_files(restored) == PUBLIC_FILES
    assert ledger.open(restored).rollback(to=0).state == edited.record(0).state


@pytest.mark.parametrize("flags", ["-fd", "-fdx", "-fdX"])
@pytest.mark.parametrize("git_root", [".", ".."])
def test_history_survives_git_clean(directory, tmp_path, flags, git_root):
    (tmp_path / "repository").mkdir()
    directory = directory.rename(tmp_path / "repository/model")
    list_git_files(directory / git_root)
    repository = ledger.init(directory)
    record, expected = increment_tensors(repository, "a"), hash_files(directory)
    for _ in range(2):  # The first run may delete the .gitignore.
        run_git(directory / git_root, "clean", flags)
    assert repository.recover() == (None if flags == "-fdX" else "rebuilt")
    assert repository.head == record and hash_files(directory) == expected and repository.verify(deep=True).ok


def test_missing_database_is_not_replaced_by_a_new_history(edited):
    remove_database(edited)
    for command in ("init", "log", "verify", "rollback"):
        result = run_command(command, edited.folder)
        assert result.code != 0 and "ledger recover" in result.err + result.out
    assert run_command("recover", edited.folder).code == 0 and edited.head.number == 3


def test_rebuild_refuses_untrusted_missing_and_damaged_copies(edited, tmp_path):
    remove_database(edited)
    with switch_user(tmp_path / "stranger"), pytest.raises(ledger.IntegrityError, match="ledger key trust"):
        edited.recover()
    (path,) = get_store_path(edited.folder).glob("records/1-*")
    path.write_bytes(path.read_bytes().replace(b"bump", b"lump"))
    with pytest.raises(ledger.IntegrityError, match=path.name):
        edited.recover()
    path.unlink()
    with pytest.raises(ledger.IntegrityError, match="record"):
        edited.recover()
    assert not (edited.folder / ".ledger/ledger.db").exists()


def test_gc_keeps_another_git_branch_and_rebuild_follows_the_files(repository):
    def commit_all(message):
        list_git_files(repository.folder)
        run_git(repository.folder, "commit", "-m", message)

    commit_all("base")
    run_git(repository.folder, "checkout", "-b", "experiment")
    increment_tensors(repository, "a")
    increment_tensors(repository, "a")
    commit_all("experiment")
    run_git(repository.folder, "checkout", "-")
    repository.accept_head()
    record = increment_tensors(repository, "b")
    repository.gc()
    remove_database(repository)
    ledger.forget_head(repository.folder)
    assert repository.recover() == "rebuilt" and repository.head == record
    run_git(repository.folder, "checkout", "--force", "experiment")
    assert repository.accept_head().number == 2 and repository.verify(deep=True).ok


def test_verify_says_when_earlier_revisions_cannot_be_restored(edited):
    assert edited.verify().has_store and edited.verify().unrestorable_revision is None
    shutil.rmtree(get_store_path(edited.folder))
    assert not edited.verify().has_store and "no earlier revision" in run_command("verify", edited.folder).out
    increment_tensors(edited, "d")
    assert edited.verify().has_store and edited.verify().unrestorable_revision == 2


def test_reading_format_1_writes_nothing(format_1, tmp_path):
    before = hash_files(format_1.folder, everything=True)
    assert format_1.verify(deep=True).ok and format_1.status().clean and format_1.diff(0, 1)
    expected = json.loads((tmp_path / "sums.json").read_text())[0]
    assert hash_files(format_1.checkout(tmp_path / "out", 0)) == expected
    assert hash_files(format_1.folder, everything=True) == before


def test_migration_survives_a_kill_at_every_step(format_1, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    pristine, head = shutil.copytree(format_1.folder, tmp_path / "pristine"), format_1.head
    for step in itertools.count():
        shutil.rmtree(format_1.folder)
        shutil.copytree(pristine, format_1.folder)
        killed = kill_at_step(step, format_1.recover)
        report = format_1.verify(deep=True)
        assert report.ok and not report.store_exposed, step
        format_1.gc()
        assert not (format_1.folder / ".ledger/store/.git").exists()
        assert len(list(get_store_path(format_1.folder).glob("records/*"))) == head.number + 1
        if not killed:
            break
    assert step > 10


def test_migrated_store_survives_git_clean_with_a_committed_readme(format_1):
    assert ".ledger/store/README" in list_git_files(format_1.folder)
    (orphan := format_1.folder / ".ledger/store/.git/objects" / ("0" * 64)).write_bytes(
        next((format_1.folder / ".ledger/store/.git/objects").iterdir()).read_bytes()
    )
    format_1.gc()
    run_git(format_1.folder, "clean", "-fdx")
    assert format_1.verify(deep=True).ok and (get_store_path(format_1.folder) / "objects" / orphan.name).exists()


def test_objects_that_an_earlier_release_wrote_after_migration_are_merged(edited):
    (previous := edited.folder / ".ledger/store/.git").mkdir()
    (get_store_path(edited.folder) / "objects").rename(previous / "objects")
    edited.recover()
    assert not previous.exists() and edited.verify(deep=True).ok


def test_first_new_record_marks_the_database_as_format_2(format_1):
    format_1.recover()
    assert execute_sql(format_1.folder, "SELECT * FROM alembic_version") == [("format_1",)]
    assert increment_tensors(format_1, "a").format == 2
    assert execute_sql(format_1.folder, "SELECT * FROM alembic_version") == [("format_2",)]
    assert (
        second_verifier.verify_directory(format_1.folder, ledger.Keyring().list_trusted()) == format_1.head.number + 1
    )
    execute_sql(format_1.folder, "UPDATE alembic_version SET version_num = 'format_1'")
    assert [finding.code for finding in format_1.verify().findings] == ["database"]


def test_store_of_a_nested_directory_is_not_tracked_or_published(directory, tmp_path):
    nested = ledger.init(save_checkpoint(directory / "draft", make_weights(1)))
    with nested.change("private") as change:
        change.attach("facts", b"a private fact")
    published = ledger.init(directory).publish(tmp_path / "public")
    assert (published / "draft" / "model.safetensors").exists() and ledger.verify(published).ok
    assert not (published / "draft" / ".ledger" / "store").exists()
    assert second_verifier.verify_directory(directory, {nested.head.key})
