"""Push, pull, clone and bundle while only one side moves."""

import json
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest

import ledger
from ledger.remotes import download, push, upload
from ledger.remotes.transport import Transport
from tests.checksums import hash_files
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    are_identical,
    flip_bit,
    increment_tensors,
    load_checkpoint,
    make_low_rank,
    make_weights,
    run_command,
    save_checkpoint,
)
from tests.ledger.remotes.helpers import Team, attach_text, list_manifests, take_snapshot


@pytest.fixture
def small_chunks(monkeypatch):
    """Each tensor spans several chunks."""
    for module in (upload, download):
        monkeypatch.setattr(module, "CHUNK_SIZE", 2000)


def test_records_keep_their_signers_and_messages(tmp_path, edited, url):
    team = Team(tmp_path, edited, url)
    with team.push_as_bob() as theirs:
        with theirs.change("low rank") as change:
            change.update("d", make_low_rank())
            change.write_file("notes/README.md", b"text")
        theirs.tag("v1")
    result = edited.pull(url)
    assert (result.records, result.objects, result.rebased, result.ahead) == (2, 2, {}, 0)
    record = edited.record("v1")
    assert (record.message, record.author, record.key) == ("low rank", "bob", team.their_key)
    team.assert_converges()
    edited.rollback(to=0)
    assert are_identical(load_checkpoint(edited.folder), make_weights())


def test_pull_of_a_chain_of_deltas(tmp_path):
    weights, remote = make_weights(names="ab", shape=(256, 256)), tmp_path / "remote"
    ours = ledger.init(save_checkpoint(tmp_path / "large", weights))
    whole_size = ours.push(remote).bytes
    theirs = ledger.clone(remote, tmp_path / "copy")
    for row in range(3):
        weights["a"][row] += 1
        save_checkpoint(ours.folder, weights)
        ours.commit("step")
    assert ours.push(remote).bytes == theirs.pull(remote).bytes < whole_size / 10
    assert are_identical(load_checkpoint(theirs.folder), weights) and theirs.verify(deep=True).ok
    assert are_identical(load_checkpoint(ledger.clone(remote, tmp_path / "newest", rev=3).folder), weights)


def test_commands(tmp_path, edited, url, caplog):
    first = run_command("push", edited.folder, url, "--json")
    assert (first.code, json.loads(first.out)["records"], json.loads(first.out)["first_use"]) == (0, 4, True)
    assert caplog.text.count("Earlier weights") == 1 and url in caplog.text
    assert run_command("clone", url, tmp_path / "copy").code == 0
    increment_tensors(edited, "d")
    assert "1 record and 1 object" in run_command("push", edited.folder, url).out
    assert caplog.text.count("Earlier weights") == 1
    assert json.loads(run_command("pull", tmp_path / "copy", url, "--json").out)["head"] == edited.head.digest
    for command in ("push", "pull"):
        assert json.loads(run_command(command, tmp_path / "copy", url, "--json").out)["bytes"] == 0
    assert run_command("clone", f"{url}/absent", tmp_path / "other").code == 2 and not (tmp_path / "other").exists()


def test_exactly_one_of_racing_pushes_wins(tmp_path, repository, url, monkeypatch):
    repository.push(url)
    clones = [ledger.clone(url, tmp_path / name) for name in "abc"]
    for clone in clones:
        increment_tensors(clone, clone.folder.name)
    barrier, commit_manifest = threading.Barrier(len(clones), timeout=30), push.commit_manifest

    def commit_together(*arguments):
        barrier.wait()
        commit_manifest(*arguments)

    with monkeypatch.context() as patch, ThreadPoolExecutor(len(clones)) as pool:
        patch.setattr(push, "commit_manifest", commit_together)
        errors = [future.exception() for future in [pool.submit(clone.push, url) for clone in clones]]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", "Refused", "Refused"]
    repository.pull(url)
    assert take_snapshot(repository) == take_snapshot(clones[errors.index(None)])
    for loser in (clone for clone, error in zip(clones, errors, strict=True) if error):
        assert run_command("push", loser.folder, url).code == 1
        loser.pull(url)
        assert loser.push(url).records == 1
    repository.pull(url)
    assert sorted(record.message for record in repository.log()[1:]) == ["bump a", "bump b", "bump c"]


def test_server_that_ignores_conditional_writes_is_refused(repository, tmp_path, monkeypatch):
    filesystem = type(fsspec.filesystem("memory"))
    pipe_file = filesystem.pipe_file
    monkeypatch.setattr(filesystem, "pipe_file", lambda self, path, data, mode: pipe_file(self, path, data))
    with pytest.raises(ledger.Refused, match="If-None-Match"):
        repository.push(f"memory://{tmp_path.name}")


def test_push_whose_response_was_lost_has_won(repository, tmp_path, monkeypatch):
    write_file, url = Transport._write_file, f"memory://{tmp_path.name}"

    def write_twice(*arguments):
        write_file(*arguments)
        write_file(*arguments)

    monkeypatch.setattr(Transport, "_write_file", write_twice)
    assert repository.push(url).records == 1
    assert take_snapshot(ledger.clone(url, tmp_path / "copy")) == take_snapshot(repository)


def fail_after(patch, name, call_count):
    """Let `call_count` transfers of chunks through the method `name` succeed. Returns their sizes."""
    original, sizes, lock = getattr(Transport, name), [], threading.Lock()

    def transfer(self, path, *arguments, **options):
        with lock:
            if path.startswith("chunks"):
                if len(sizes) == call_count:
                    raise ConnectionResetError
                sizes.append(len(arguments[0]) if name == "write_file" else arguments[1])
        return original(self, path, *arguments, **options)

    patch.setattr(Transport, name, transfer)
    return sizes


def test_interrupted_push_resumes(tmp_path, edited, url, small_chunks, monkeypatch):
    total = edited.push(tmp_path / "reference").bytes
    with monkeypatch.context() as patch, pytest.raises(OSError):
        sizes = fail_after(patch, "write_file", 12)
        edited.push(url)
    assert edited.push(url).bytes == total - sum(sizes) < total - 10_000
    assert ledger.clone(url, tmp_path / "copy").verify(deep=True).ok


def test_interrupted_clone_resumes(tmp_path, edited, small_chunks, monkeypatch):
    total = edited.push(tmp_path / "remote").bytes
    with monkeypatch.context() as patch, pytest.raises(OSError):
        fail_after(patch, "read_range", len(list((tmp_path / "remote" / "chunks").iterdir())) - 2)
        ledger.clone(tmp_path / "remote", tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    sizes = fail_after(monkeypatch, "read_range", None)
    assert ledger.clone(tmp_path / "remote", tmp_path / "copy").verify(deep=True).ok
    assert sum(sizes) < total / 2 and not list(tmp_path.glob(".partial*"))


def test_progress_reaches_its_total(tmp_path, edited, monkeypatch):
    steps = {}

    @contextmanager
    def track_progress(description, total, unit):
        counts = []
        yield counts.append
        steps[description] = total > 0 and sum(counts) == total

    for module in (upload, download):
        monkeypatch.setattr(module, "track_progress", track_progress)
    edited.push(tmp_path / "remote")
    ledger.clone(tmp_path / "remote", tmp_path / "copy")
    assert steps == {"Uploading": True, "Downloading": True}


def test_clone_of_a_revision_fetches_only_its_objects(tmp_path, repository):
    with repository.change("drop") as change:
        change.remove("h")
    increment_tensors(repository, "a")
    repository.tag("v1")
    increment_tensors(repository, "b")
    repository.push(tmp_path / "remote")
    clone = ledger.clone(tmp_path / "remote", tmp_path / "copy", rev="v1")
    assert clone.verify().ok and clone.tags() == {"v1": 2}
    assert hash_files(clone.folder) == hash_files(repository.checkout(tmp_path / "expected", "v1"))
    with clone._sessions.open_read() as session:
        for absent in (repository.tensors(0)["h"], repository.tensors()["b"]):
            assert not session.resolver.store.contains(absent.sha256)
    assert clone.pull(tmp_path / "remote").objects == 1 and not clone.verify(deep=True).ok
    assert clone.pull(tmp_path / "remote", all_revisions=True).objects == 2 and clone.verify(deep=True).ok
    assert ledger.clone(tmp_path / "remote", tmp_path / "second", rev="HEAD~3").head == repository.record(1)
    with pytest.raises(ledger.UsageError, match="v2"):
        ledger.clone(tmp_path / "remote", tmp_path / "third", rev="v2")


def test_attachments_travel_only_when_asked_for(team):
    record = attach_text(team.ours, b"a private fact")
    assert team.ours.push(team.url).withheld == 1
    assert not any(record.attachments["facts"] in path.read_text() for path in list_manifests(team.url))
    with team.switch_to_bob():
        assert team.theirs.pull(team.url, facts=True).unavailable == 1
    assert team.ours.push(team.url, facts=True).objects == 1
    with team.switch_to_bob():
        assert team.theirs.pull(team.url).withheld == 1
        assert team.theirs.verify(deep=True).require().deep["withheld"] == 1
        with pytest.raises(ledger.IntegrityError, match="--facts"):
            team.theirs.attachment(record, "facts")
        team.theirs.pull(team.url, facts=True)
        assert team.theirs.attachment(record, "facts") == b"a private fact"


def test_bundle(tmp_path, edited):
    record, path = attach_text(edited, b"fact"), tmp_path / "backup.bundle"
    assert run_command("bundle", edited.folder, "--out", path, "--facts").code == 0
    clone = ledger.clone(path, tmp_path / "copy", facts=True)
    assert take_snapshot(clone) == take_snapshot(edited) and clone.attachment(record, "facts") == b"fact"
    increment_tensors(edited, "d")
    assert edited.bundle(path).withheld == 1
    assert clone.pull(path).objects == 1 and clone.verify(deep=True).ok
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path / "unpacked")
    assert edited.push(tmp_path / "unpacked").bytes == 0
    with pytest.raises(ledger.UsageError, match="bundle"):
        edited.push(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ledger.FormatError, match="truncated"):
        clone.pull(path)


@pytest.mark.xdist_group("s3")
def test_s3_bundle_and_errors(tmp_path, edited, s3_url):
    edited.bundle(tmp_path / "backup")
    fsspec.filesystem("s3").put_file(tmp_path / "backup", s3_url)
    assert take_snapshot(ledger.clone(s3_url, tmp_path / "copy")) == take_snapshot(edited)
    with pytest.raises(OSError, match=s3_url):
        edited.push(f"{s3_url}/remote", storage_options={"key": "test-user", "secret": "incorrect"})
    result = run_command("push", edited.folder, "s3://absent-bucket/model")
    assert result.code == 2 and "absent-bucket" in result.err


def test_thin_ledgers(tmp_path, directory):
    thin, remote = ledger.init(directory, thin=True), tmp_path / "remote"
    increment_tensors(thin, "a")
    thin.push(remote)
    clone = ledger.clone(remote, tmp_path / "copy")
    increment_tensors(clone, "b")
    with clone.change("drop") as change:
        change.remove("c")
    clone.push(remote)
    assert thin.pull(remote).objects == 2 and thin.verify(deep=True).ok
    thin.rollback(to=0)
    assert are_identical(load_checkpoint(directory), make_weights())


def test_published_copy_pushes_what_it_has(tmp_path, edited):
    published, remote = ledger.open(edited.publish(tmp_path / "public")), tmp_path / "remote"
    assert published.push(remote).unavailable == 3
    assert ledger.clone(remote, tmp_path / "copy").verify().ok
    assert edited.push(remote).objects == 3
    assert published.pull(remote, all_revisions=True).objects == 3 and published.verify(deep=True).ok


def test_push_without_the_bytes_of_the_head_is_refused(tmp_path, directory):
    thin = ledger.init(directory, thin=True)
    flip_bit(directory / WEIGHTS_FILE, "a")
    with pytest.raises(ledger.IntegrityError, match="tensor a"):
        thin.push(tmp_path / "remote")
    assert not (tmp_path / "remote").exists()


def test_push_reads_the_working_file_if_the_store_is_damaged(tmp_path, edited):
    with edited._sessions.open_write() as session:
        session.resolver.store.write_object(session.state.files[WEIGHTS_FILE].tensors["a"].sha256, [b"damaged"])
    edited.push(tmp_path / "remote")
    assert ledger.clone(tmp_path / "remote", tmp_path / "copy").verify(deep=True).ok


def test_pull_reshards_and_keeps_unrecorded_changes(tmp_path, team):
    with team.push_as_bob() as theirs:
        theirs.commit("reshard", save_checkpoint(tmp_path / "other", make_weights(1), shards=2))
    (team.ours.folder / "notes.txt").write_text("unrecorded")
    expected = take_snapshot(team.ours)
    with pytest.raises(ledger.IntegrityError, match=r"notes\.txt"):
        team.ours.pull(team.url)
    assert take_snapshot(team.ours) == expected
    (team.ours.folder / "notes.txt").unlink()
    team.ours.pull(team.url)
    team.assert_converges()


def test_pruned_bytes_stay_home(tmp_path, repository):
    for _ in range(3):
        increment_tensors(repository, "a")
    pruned = repository.tensors(2)["a"].sha256
    repository.prune([2])
    assert repository.push(tmp_path / "remote").unavailable == 0
    assert pruned not in list_manifests(tmp_path / "remote")[0].read_text()
    clone = ledger.clone(tmp_path / "remote", tmp_path / "copy")
    assert clone.verify(deep=True).ok and take_snapshot(clone) == take_snapshot(repository)
    with pytest.raises(ledger.IntegrityError, match="pruned"):
        ledger.clone(tmp_path / "remote", tmp_path / "second", rev=2)


def test_prune_after_a_push(tmp_path, team):
    for _ in range(3):
        increment_tensors(team.ours, "a")
    team.ours.push(team.url)
    team.ours.prune([1, 2])
    increment_tensors(team.ours, "a")
    team.assert_converges()
    clone = ledger.clone(team.url, tmp_path / "copy")
    assert clone.verify(deep=True).ok and (clone.read("a", 3) == team.ours.read("a", 3)).all()
    with pytest.raises(ledger.MissingBytes, match="pruned"):
        team.ours.read("a", 2)


def test_format_1_history(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "formats" / "1.tar.gz") as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    keys = [tmp_path / "stored" / "key.pub"]
    stored = ledger.open(tmp_path / "stored" / "model", keys)
    stored.push(tmp_path / "remote", facts=True)
    clone = ledger.clone(tmp_path / "remote", tmp_path / "copy", facts=True, keys=keys)
    assert take_snapshot(clone) == take_snapshot(stored) and clone.verify(deep=True).ok


def test_clone_that_fetched_nothing_leaves_nothing(tmp_path, team, monkeypatch):
    fail_after(monkeypatch, "read_range", 0)
    (tmp_path / "empty").mkdir()
    assert run_command("clone", team.url, tmp_path / "empty").code == 1
    assert not list((tmp_path / "empty").iterdir())


@pytest.mark.parametrize("location", ["model/inside", "occupied", "unknown://host/path", ""])
def test_invalid_push_locations(tmp_path, repository, location, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(tmp_path / "occupied", make_weights())
    expected = hash_files(tmp_path / "occupied"), hash_files(repository.folder)
    assert run_command("push", repository.folder, location).code == 2
    assert (hash_files(tmp_path / "occupied"), hash_files(repository.folder)) == expected


def test_credentials_in_a_url_are_never_printed(repository):
    result = run_command("push", repository.folder, "unknown://user:secret@host/path?token=secret")
    assert "unknown://host/path" in result.err and "secret" not in result.err


def test_pull_refuses_patterns_that_would_expose_an_ignored_file(team):
    with team.ours.change("ignore") as change:
        change.write_file(".ledgerignore", b"*.env\n")
    team.ours.push(team.url)
    (team.ours.folder / "private.env").write_text("token")
    with team.push_as_bob() as theirs, theirs.change("other patterns") as change:
        change.write_file(".ledgerignore", b"*.log\n")
    expected = take_snapshot(team.ours)
    with pytest.raises(ledger.Refused, match=r"private\.env"):
        team.ours.pull(team.url)
    assert take_snapshot(team.ours) == expected
    (team.ours.folder / "private.env").unlink()
    assert team.ours.pull(team.url).records == 1 and team.ours.verify().ok


@pytest.mark.parametrize("method", ["push", "bundle", "publish"])
def test_sharing_warns_of_unrecorded_changes(tmp_path, repository, caplog, method):
    getattr(repository, method)(tmp_path / "clean")
    assert "unrecorded" not in caplog.text
    (repository.folder / "notes.txt").write_text("new")
    getattr(repository, method)(tmp_path / "outdated")
    assert "notes.txt" in caplog.text
