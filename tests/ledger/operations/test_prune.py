"""A prune frees the bytes of its revisions, and every other revision survives it, or a kill at any of its steps."""

import itertools
import json
import os
import shutil

import ml_dtypes
import numpy as np
import pytest

import ledger
from ledger.signing import heads
from ledger.storage.objects.local_store import LocalObjectStore
from ledger.transaction import archiver
from ledger.transaction.commit import commit_plan
from ledger.transaction.plan import CommitPlan
from tests.checksums import hash_files
from tests.ledger import second_verifier
from tests.ledger.crashes import kill_at_step
from tests.ledger.helpers import (
    flip_bit,
    get_finding_codes,
    get_store_path,
    increment_tensors,
    make_low_rank,
    make_weights,
    run_command,
    save_checkpoint,
    switch_user,
)


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture(params=[False, True], ids=["loose", "batched"])
def trained(request, tmp_path, monkeypatch):
    """Revisions 1 to 5 each change a dense delta, a sparse one and factors. One tensor stays in the pack."""
    monkeypatch.setattr(archiver, "MIN_BULK_COUNT", 1 if request.param else 64)
    weights = make_weights(0, ["dense", "sparse", "factors", "frozen"], (64, 64))
    weights = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights.items()}
    repository, rng = ledger.init(save_checkpoint(tmp_path / "model", weights)), np.random.default_rng(0)
    for step in range(5):
        with repository.change(f"step {step}") as change:
            for name, scale in (("dense", 1e-2), ("sparse", 1e-4)):
                noisy = change.read(name).astype("f4") + rng.normal(0, scale, (64, 64))
                change.write(name, noisy.astype(ml_dtypes.bfloat16))
            change.update("factors", make_low_rank((64, 64), step))
            change.attach("note", b"private")
    return repository


def list_digests(repository, numbers):
    return {segment.sha256 for number in numbers for segment in repository.state(number).iter_segments()}


def assert_only_pruned_are_gone(repository, pruned):
    retained = list_digests(repository, set(range(repository.head.number + 1)) - set(pruned))
    store = LocalObjectStore(repository.folder)
    assert all(store.read(digest) is not None for digest in retained)
    assert store.list_digests().isdisjoint(list_digests(repository, pruned) - retained)


@pytest.mark.parametrize("rounds", [[[0]], [[1, 2, 3, 4]], [[2], [0, 3], [1]], [[0, 1, 2, 3, 4]]], ids=str)
def test_prune_removes_exactly_the_bytes_that_no_other_revision_holds(trained, rounds):
    files, pruned = hash_files(trained.folder), []
    for numbers in rounds:
        assert trained.prune(numbers).record.details == {"revisions": numbers}
        assert_only_pruned_are_gone(trained, pruned := pruned + numbers)
    report = trained.verify(deep=True)
    assert report.ok and report.pruned_revisions == sorted(pruned) and report.unrestorable_revision is None
    assert hash_files(trained.folder) == files and trained.attachment(trained.record(2), "note") == b"private"
    assert trained.gc().freed == 0 and second_verifier.verify_directory(trained.folder, report.signers)


def test_factors_are_joined_across_a_pruned_revision(trained):
    assert trained.prune("2..3").freed > 0 and len(trained.factors(1, 4)["factors"].updates) == 3


def test_kill_at_every_step_of_a_prune(trained, tmp_path):
    pristine, head = shutil.copytree(trained.folder, tmp_path / "copy"), heads.read_remembered_head(trained.folder)
    retained, outcomes = list_digests(trained, [1, 3, 4, 5]), set()
    for step_index in itertools.count():
        shutil.rmtree(trained.folder)
        shutil.copytree(pristine, trained.folder)
        heads.remember_head(trained.folder, head)
        # Writes go to partial files, so what a kill leaves changes only at these steps.
        if not kill_at_step(step_index, lambda: trained.prune([0, 2]), [(os, "replace"), (os, "unlink")]):
            break
        store = LocalObjectStore(trained.folder)
        assert all(store.read(digest) is not None for digest in retained)
        trained.gc()
        outcomes.add(trained.head.kind)
        assert_only_pruned_are_gone(trained, [0, 2] if trained.head.kind == "prune" else [])
        assert len(list(get_store_path(trained.folder).glob("packs/*.pack"))) == 1
    assert outcomes == {"change", "prune"} and trained.verify(deep=True).ok


def test_commands_name_the_prune_instead_of_damage(edited, tmp_path):
    for _ in range(2):
        increment_tensors(edited, "a")
    directory, files = edited.folder, hash_files(edited.folder)
    assert json.loads(run_command("prune", directory, "--rev", "4", "--dry-run", "--json").out)["revisions"] == [4]
    assert edited.head.number == 5 and run_command("prune", directory, "--rev", "4").code == 0
    for arguments in (
        ["rollback"],
        ["checkout", "--rev", 4, "--out", tmp_path / "out"],
        ["export", "--out", tmp_path / "out"],
    ):
        result = run_command(arguments[0], directory, *arguments[1:])
        assert result.code == 1 and "revision 4 was pruned by record 6" in result.err and "3 and 5" in result.err
    assert hash_files(directory) == files and not (tmp_path / "out").exists()
    assert edited.prune(4).record is None and edited.rollback(to=3) and edited.verify(deep=True).ok


def test_current_and_tagged_revisions_are_protected(edited):
    edited.tag("best", 1)
    for revision in (1, "best", 3, 4, None, "2..HEAD"):
        with pytest.raises(ledger.Refused):
            edited.prune(revision)
    for options in ({"revisions": "2..1"}, {"revisions": 9}, {"keep_last": 0}):
        with pytest.raises(ledger.UsageError):
            edited.prune(**options)
    increment_tensors(edited, "d")
    assert edited.prune(keep_last=1, dry_run=True).revisions == [2, 3, 4]
    assert edited.prune(keep_last=2, force=True).revisions == [1, 2]


def test_bytes_that_a_rollback_or_a_new_commit_brings_back_remain(repository):
    for _ in range(3):
        increment_tensors(repository, "a")
    values = repository.read("a", 2)
    repository.rollback(to=1)
    repository.prune([1, 2])
    with repository.change("again") as change:
        change.write("a", values)
    repository.rollback(to=0)
    repository.gc()
    assert_only_pruned_are_gone(repository, [1, 2])


def test_revisions_of_another_git_branch_survive(repository, tmp_path):
    database = repository.folder / ".ledger" / "ledger.db"
    increment_tensors(repository, "a")
    fork = shutil.copytree(repository.folder, tmp_path / "fork", ignore=shutil.ignore_patterns("store"))
    increment_tensors(repository, "b")
    branch = list_digests(repository, [1, 2])
    shutil.copytree(fork, database.parents[1], dirs_exist_ok=True)
    repository.accept_head()
    increment_tensors(repository, "a")
    repository.prune([0, 1])
    assert all(LocalObjectStore(repository.folder).read(digest) is not None for digest in branch)


def test_damaged_delta_keeps_its_base(repository):
    digest = increment_tensors(repository, "a").tensors[0].after.sha256
    flip_bit(path := get_store_path(repository.folder) / "objects" / digest, offset=40)
    repository.prune(0)
    flip_bit(path, offset=40)
    assert LocalObjectStore(repository.folder).read(digest) is not None


def sign_prune(repository, revisions):
    with repository._sessions.open_write() as session:
        commit_plan(session, CommitPlan("prune", "Prune", session.state, {"revisions": revisions}))


def test_gc_leaves_the_prune_of_a_collaborator_to_the_user(repository, tmp_path):
    digest = increment_tensors(repository, "a").tensors[0].after.sha256
    increment_tensors(repository, "a")
    own_key = repository.head.key
    with switch_user(tmp_path / "other"):
        run_command("key", "trust", own_key)
        sign_prune(repository, [1])
        other_key = repository.head.key
    run_command("key", "trust", other_key)
    repository.gc()
    assert LocalObjectStore(repository.folder).contains(digest)
    assert repository.prune().record is None and not LocalObjectStore(repository.folder).contains(digest)


def test_prune_of_a_later_revision_is_invalid(repository):
    sign_prune(repository, [1])
    assert get_finding_codes(repository.folder) == ["record_invalid"]


def test_pruned_revision_takes_no_tag_until_a_rollback_retains_its_bytes(repository):
    for _ in range(2):
        increment_tensors(repository, "a")
    sign_prune(repository, [1])  # As a pull leaves it: the bytes are still here.
    with pytest.raises(ledger.Refused, match="rollback --to 1"):
        repository.tag("best", 1)
    expected = repository.read("a", 1)
    repository.tag("best", repository.rollback(to=1))
    increment_tensors(repository, "a")
    repository.prune(keep_last=1)
    assert np.array_equal(repository.read("a", "best"), expected)


def test_anchor_of_the_installed_edits_is_protected(edited):
    for seed in range(2):
        with edited.change("edit", kind="edit", details={"editor": 1}) as change:
            change.update("c", make_low_rank(seed=seed))
    with pytest.raises(ledger.Refused, match="revision 3"):
        edited.prune(3)
    assert edited.prune(keep_last=1, dry_run=True).revisions == [1, 2, 4]
    assert edited.prune(keep_last=1, dry_run=True, force=True).revisions == [1, 2, 3, 4]
    increment_tensors(edited, "d")
    assert edited.prune(keep_last=1).revisions == [1, 2, 3, 4, 5]
