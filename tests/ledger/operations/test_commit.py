"""A commit's own details, and its choice of files."""

import json

import pytest

import ledger
from tests.checksums import hash_files
from tests.ledger.helpers import (
    INDEX_FILE,
    WEIGHTS_FILE,
    are_identical,
    load_checkpoint,
    make_weights,
    run_command,
    save_checkpoint,
)


def test_details_are_signed_even_if_no_file_changed(repository):
    pairs = ("step=10", "loss=NaN", "run=a=b", 'data={"split":[1]}')
    result = run_command("commit", repository.folder, "-m", "step", *(f"--detail={pair}" for pair in pairs), "--json")
    expected = {"step": 10, "loss": "NaN", "run": "a=b", "data": {"split": [1]}}
    assert json.loads(result.out)["record"]["details"] == expected and repository.verify().ok
    assert run_command("commit", repository.folder, "-m", "step", "--detail", "step").code == 2


@pytest.mark.parametrize("details", [{"source": "x"}, {"loss": float("nan")}, {1: 2}, {"a": object()}, ["a"]])
def test_invalid_details_are_refused(repository, details):
    with pytest.raises(ledger.UsageError):
        repository.commit("step", details=details)
    assert repository.head.number == 0


def test_chosen_files_replace_the_weights_in_any_layout_and_keep_the_rest(repository, tmp_path):
    (repository.folder / "README.md").write_text("mine")
    repository.commit("describe")
    for seed, shards in ((1, 2), (2, 1)):
        source = save_checkpoint(tmp_path / "checkpoint", make_weights(seed), shards)
        (source / "optimizer.safetensors").write_bytes(b"not read")
        chosen = [path.name for path in source.glob("model*")]
        repository.commit("step", source, files=chosen)
        assert hash_files(repository.folder).keys() - {".gitignore"} == {"README.md", "config.json", *chosen}
        assert are_identical(load_checkpoint(repository.folder), make_weights(seed))
    assert repository.commit("again", source, files=WEIGHTS_FILE) is None and repository.verify(deep=True).ok


@pytest.mark.parametrize("files", [["absent"], ["../model/config.json"], [INDEX_FILE]])
def test_choice_that_is_absent_or_incomplete_is_refused(repository, tmp_path, files):
    for source in (save_checkpoint(tmp_path / "checkpoint", make_weights(1), shards=2), None):
        with pytest.raises(ledger.UsageError):
            repository.commit("step", source, files=files)
    assert repository.head.number == 0 and repository.verify().ok


def test_commit_from_takes_the_ignore_file_only_if_the_directory_has_none(repository, tmp_path):
    for seed, patterns in enumerate(["*.env", "*.log"], 1):
        source = save_checkpoint(tmp_path / "source", make_weights(seed))
        (source / ".ledgerignore").write_text(patterns)
        assert repository.commit("copy", source) and repository.read_file(".ledgerignore") == b"*.env"
