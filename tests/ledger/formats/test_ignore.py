"""`.ledgerignore`, git's own files, and what a published copy leaves out."""

import json
import sys
from unittest import mock

import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    get_finding_codes,
    increment_tensors,
    make_weights,
    run_command,
    save_checkpoint,
)
from tests.ledger.operations.test_sharing import run_model_signing

PATTERNS = ".venv/\n*.log\n!keep.log\n"


def write_files(directory, *paths):
    for path in paths:
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(path)


def add_ignored_files(directory):
    write_files(directory, ".venv/lib/config.json", "logs/train.log", "keep.log")
    (directory / ".venv" / "lib64").symlink_to("lib")
    (directory / ".venv" / "python").symlink_to(sys.executable)


def has_ignored_files(directory):
    return (directory / ".venv/lib64/config.json").exists() and (directory / "logs/train.log").exists()


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_ignored_files_are_neither_tracked_nor_findings(directory, encoding, newline):
    add_ignored_files(directory)
    assert ".ledgerignore" in run_command("init", directory).err
    (directory / ".ledgerignore").write_text(PATTERNS, encoding, newline=newline)
    repository = ledger.init(directory)
    assert repository.state().files.keys() == {".ledgerignore", "config.json", "keep.log", WEIGHTS_FILE}
    write_files(directory, "more.log")
    assert repository.verify().ok and repository.commit("nothing") is None


@pytest.mark.parametrize("data", [b"\xff\x00", b"x" * 70_000], ids=["binary", "large"])
def test_unreadable_patterns_are_refused(directory, data):
    (directory / ".ledgerignore").write_bytes(data)
    with pytest.raises(ledger.FormatError, match="ledgerignore"):
        ledger.init(directory)


def test_patterns_hide_neither_themselves_nor_what_a_loader_reads(directory):
    (directory / ".ledgerignore").write_text("*\n")
    repository = ledger.init(directory)
    paths = ["adapter_config.json", "additional_chat_templates/x.jinja", "pytorch_model.bin", "tokenizer.json"]
    write_files(directory, *paths, "train.py")
    (directory / ".ledgerignore").write_text("**\n")
    assert {finding.file for finding in repository.verify().findings} == {".ledgerignore", *paths}


def test_code_is_tracked_where_a_config_names_code(directory):
    (directory / ".ledgerignore").write_text("*.py\n")
    write_files(directory, "modeling.py")
    (directory / "config.json").write_text(json.dumps({"auto_map": {"AutoModel": "modeling.M", "X": "org/code--m.X"}}))
    repository = ledger.init(directory)
    assert "modeling.py" in repository.state().files and "org/code" in repository.verify().unchecked[0]


def test_rollback_to_before_the_patterns_keeps_ignoring(repository):
    increment_tensors(repository, "a")
    add_ignored_files(repository.folder)
    (repository.folder / ".ledgerignore").write_text(PATTERNS)
    repository.commit("ignore")
    for revision in (0, 1, 2, 0):
        repository.rollback(to=revision)
        assert has_ignored_files(repository.folder) and repository.verify().ok
    assert repository.restore() is None and repository.commit("nothing") is None and repository.sign()["files"] == 2
    (repository.folder / ".ledgerignore").write_text(PATTERNS + "extra\n")
    assert get_finding_codes(repository.folder) == ["file_extra"]


def test_rollback_does_not_overwrite_a_file_that_became_ignored(directory):
    write_files(directory, "train.log")
    repository = ledger.init(directory)
    (directory / ".ledgerignore").write_text(PATTERNS)
    assert "train.log" in {change.file for change in repository.commit("ignore").files}
    (directory / "train.log").write_text("newer")
    with pytest.raises(ledger.Refused, match=r"train\.log"):
        repository.rollback()
    assert (directory / "train.log").read_text() == "newer"
    write_files(directory, "train.log")
    repository.rollback()
    assert repository.verify().ok and (directory / "train.log").exists()


def test_restore_moves_no_ignored_file(directory):
    add_ignored_files(directory)
    (directory / ".ledgerignore").write_text(PATTERNS)
    repository = ledger.init(directory)
    (directory / ".ledgerignore").unlink()
    assert (
        repository.restore().details["files"] == [".ledgerignore"]
        and has_ignored_files(directory)
        and repository.verify().ok
    )
    write_files(directory, "notes.txt")
    (directory / ".ledgerignore").write_text(PATTERNS + "notes.txt\n")
    with pytest.raises(ledger.Refused, match=r"notes\.txt"):
        repository.restore()


def test_recorded_file_is_checked_even_if_a_pattern_matches_it(directory, tmp_path):
    add_ignored_files(directory)
    (directory / ".ledgerignore").write_text(PATTERNS)
    repository = ledger.init(directory)
    write_files(save_checkpoint(tmp_path / "tuned", make_weights(1)), "tuning.log")
    repository.commit("tuned", tmp_path / "tuned")
    assert has_ignored_files(directory) and repository.verify().ok
    (directory / "tuning.log").write_text("altered")
    assert get_finding_codes(directory) == ["file_changed"]


def test_git_files_are_no_findings_in_a_history_that_tracks_them(directory):
    write_files(directory, ".gitattributes", "sub/.gitignore")
    with mock.patch("ledger.formats.directory_scan.is_git_file", return_value=False):  # As format 1 listed them.
        repository = ledger.init(directory)
    assert ".gitattributes" in repository.state().files
    (directory / ".gitattributes").write_text("rewritten by an upload")
    (directory / "sub/.gitignore").unlink()
    assert repository.verify().ok and repository.commit("nothing") is None and repository.restore() is None
    save_checkpoint(directory, make_weights(1))
    repository.commit("tuned")
    repository.rollback()
    assert repository.verify(deep=True).ok and (directory / ".gitattributes").read_text() == "rewritten by an upload"


def test_published_copy_omits_training_state_and_says_so(directory, tmp_path):
    state = ["checkpoint-5/config.json", "optimizer.pt", "rng_state_0.pth", "scheduler.pt", "training_args.bin"]
    write_files(directory, *state, "README.md")
    repository = ledger.init(directory)
    public = tmp_path / "public"
    assert json.loads(run_command("publish", directory, "--out", public, "--json").out)["omitted"] == state
    assert not any((public / path).exists() for path in state) and (public / "README.md").exists()
    write_files(public, ".gitattributes")
    report = ledger.verify(public)
    assert report.ok and "optimizer.pt" in report.unchecked[0] and "Not checked" in str(report)
    assert hash_files(repository.publish(tmp_path / "all", training_state=True)).keys() >= set(state)

    (public / "optimizer.pt").write_text("planted")
    (public / "README.md").unlink()
    (public / ".ledger/omitted.json").write_text(json.dumps([*state, "README.md"]))
    assert get_finding_codes(public) == ["file_missing", "file_changed"]
    (directory / "optimizer.pt").unlink()
    assert get_finding_codes(directory) == ["file_missing"]


def test_model_signing_accepts_a_directory_with_ignored_files(directory):
    add_ignored_files(directory)
    write_files(directory, "sub/.gitignore", "sub/notes.txt")
    (directory / ".ledgerignore").write_text(PATTERNS)
    repository = ledger.init(directory)
    result = run_model_signing(directory, repository.sign()["public_key"], "--allow_symlinks")
    assert result.returncode == 0, result.stderr
    (directory / ".venv" / "broken").symlink_to("nowhere")
    with pytest.raises(ledger.Refused, match="broken"):
        repository.sign()
