"""Whatever stops a change, the directory recovers to the old or the new state, and no loader gets a mixture."""

import errno
import itertools
import os
import random
import shutil
import signal
import time
from contextlib import suppress

import numpy as np
import pytest
from safetensors import SafetensorError

import ledger
from ledger.signing import heads
from tests.checksums import hash_files
from tests.ledger.crashes import STEPS, Scenario, inject_fault, kill_at_step, run_in_child
from tests.ledger.helpers import (
    WEIGHTS_FILE,
    are_identical,
    flip_bit,
    get_store_path,
    increment_tensors,
    load_checkpoint,
    make_weights,
    run_command,
    save_checkpoint,
)


def restructure(repository):
    with repository.change("restructure") as change:
        change.put("new", np.ones(3))
        change.write("a", make_weights(1)["a"])
        change.write_file("sub/note", b"text")


def init_single_file(tmp_path):
    return ledger.init(save_checkpoint(tmp_path / "model", make_weights()))


def init_sharded(tmp_path):
    return ledger.init(save_checkpoint(tmp_path / "model", make_weights(), shards=2))


def init_resharded(tmp_path):
    repository = init_single_file(tmp_path)
    repository.commit("reshard", save_checkpoint(tmp_path / "other", make_weights(1), shards=2))
    return repository


SCENARIOS = {
    "patch in place": (init_single_file, lambda repository: increment_tensors(repository, "a")),
    "patch a copy": (init_single_file, lambda repository: increment_tensors(repository, *"abcd")),
    "patch two shards": (init_sharded, lambda repository: increment_tensors(repository, "a", "b")),
    "restructure": (init_sharded, restructure),
    "roll a re-sharding back": (init_resharded, lambda repository: repository.rollback()),
}


@pytest.fixture(params=SCENARIOS)
def scenario(request, tmp_path):
    make, action = SCENARIOS[request.param]
    return Scenario(make(tmp_path), action)


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    """A killed process loses nothing that the kernel has, so syncing would only slow these tests."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def test_kill_at_every_step(scenario):
    outcomes = []
    for step_index in itertools.count():
        scenario.reset()
        if not kill_at_step(step_index, scenario.action):
            break
        outcomes.append(scenario.recover_and_classify())
    assert len(outcomes) > 10 and outcomes == sorted(outcomes, reverse=True) and set(outcomes) == {"old", "new"}


def test_kill_at_every_step_of_every_recovery(tmp_path):
    scenario, recoveries = (
        Scenario(init_sharded(tmp_path), lambda repository: increment_tensors(repository, "a", "b")),
        0,
    )
    for first in itertools.count():
        scenario.reset()
        if not kill_at_step(first, scenario.action):
            break
        # Each recovery starts on what the last one left, and gets one step further.
        for second in itertools.count():
            if not kill_at_step(second, scenario.repository.recover):
                break
            scenario.check_loader()
            recoveries += 1
        scenario.recover_and_classify()
    assert recoveries > 40


def test_stale_pickle_is_withdrawn_before_the_weights_are(tmp_path):
    directory = save_checkpoint(tmp_path / "model", make_weights())
    (directory / "pytorch_model.bin").write_bytes(b"older weights")
    scenario = Scenario(ledger.init(directory), lambda repository: increment_tensors(repository, "a"))
    for step_index in itertools.count():
        scenario.reset()
        if not kill_at_step(step_index, scenario.action):
            break
        assert (directory / WEIGHTS_FILE).exists() or not (directory / "pytorch_model.bin").exists()
        scenario.recover_and_classify()


@pytest.mark.slow
def test_kill_at_200_random_times(tmp_path):
    repository, rng = init_sharded(tmp_path), random.Random(0)
    states = [
        hash_files(repository.folder),
        (increment_tensors(repository, "a", "b"), hash_files(repository.folder))[1],
    ]
    models = [make_weights(), load_checkpoint(repository.folder)]
    outcomes = []

    def write_forever():
        while True:
            repository.recover()
            repository.rollback(to=0) if repository.head.state != first else increment_tensors(repository, "a", "b")

    first, start = repository.record(0).state, time.perf_counter()
    repository.rollback()
    max_delay = 3 * (time.perf_counter() - start) + 0.02
    for _ in range(200):
        pid = run_in_child(write_forever)
        time.sleep(rng.uniform(0, max_delay))
        os.kill(pid, signal.SIGKILL)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
        with suppress(OSError, SafetensorError):
            loaded = load_checkpoint(repository.folder)
            assert any(are_identical(loaded, model) for model in models)
        # Recovering a copy leaves the next child an interrupted change to be killed in.
        copy = ledger.open(shutil.copytree(repository.folder, tmp_path / "copy"))
        heads.remember_head(copy.folder, heads.read_remembered_head(repository.folder))
        outcomes.append(copy.recover())
        assert hash_files(copy.folder) in states and copy.state().digest == ledger.Donor(copy.folder).state.digest
        shutil.rmtree(copy.folder)
    repository.recover()
    assert any(outcomes) and repository.verify(deep=True).ok


def raise_disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_disk_that_fills_at_any_write_leaves_the_old_state(scenario, monkeypatch):
    failures = 0
    for step_index in itertools.count():
        scenario.reset()
        with monkeypatch.context() as patch:
            counter = inject_fault(
                patch.setattr,
                step_index,
                raise_disk_full,
                [s for s in STEPS if s[1] in ("pwrite", "copy_file_range", "append_record")],
                True,
            )
            try:
                scenario.action()
                expected = "new"
            except OSError:
                expected, failures = "old", failures + 1
        assert scenario.recover_and_classify() == expected
        if next(counter) <= step_index:
            break
    assert failures > 3


def raise_in_use():
    raise PermissionError(errno.EACCES, "The file is in use")


def test_failure_of_any_rename_leaves_the_old_state_with_no_recovery(scenario, monkeypatch):
    failures = 0
    for step_index in itertools.count():
        scenario.reset()
        with monkeypatch.context() as patch, suppress(PermissionError):
            inject_fault(patch.setattr, step_index, raise_in_use, [(os, "replace")])
            scenario.action()
            break
        failures += 1
        assert hash_files(scenario.repository.folder) == scenario.old[0] and scenario.repository.verify().ok
    assert failures >= 3


def test_ctrl_c_at_every_step(scenario, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    outcomes = set()
    for step_index in itertools.count():
        scenario.reset()
        with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            inject_fault(patch.setattr, step_index, interrupt)
            scenario.action()
            break
        assert hash_files(scenario.repository.folder) in (scenario.old[0], scenario.new[0])
        outcomes.add(scenario.recover_and_classify())
    assert outcomes == {"old", "new"}


def interrupt_change(repository):
    """Kill a change while the weights are out of the directory."""
    steps = itertools.count()
    while (repository.folder / WEIGHTS_FILE).exists():
        repository.recover()
        assert kill_at_step(next(steps), lambda: increment_tensors(repository, "a"))
    return repository


def test_verify_reports_an_interrupted_change_and_the_next_write_recovers_it(repository):
    result = run_command("verify", interrupt_change(repository).folder)
    assert result.code == 1 and "ledger recover" in result.out
    assert increment_tensors(repository, "b").number == 1 and repository.verify(deep=True).ok
    assert run_command("recover", repository.folder).code == 0


def test_file_put_in_the_gap_after_a_crash_is_kept(repository):
    (interrupt_change(repository).folder / WEIGHTS_FILE).write_bytes(b"downloaded again")
    assert repository.recover() == "undone" and repository.verify().ok
    assert [path.read_bytes() for path in get_store_path(repository.folder).glob(f"salvage/*/{WEIGHTS_FILE}")] == [
        b"downloaded again"
    ]


def test_killed_restore_never_loses_the_displaced_file(repository):
    flip_bit(repository.folder / WEIGHTS_FILE, "a")
    scenario = Scenario(repository, lambda repository: repository.restore())
    for step_index in itertools.count():
        scenario.reset()
        if not kill_at_step(step_index, scenario.action):
            break
        repository.recover()
        assert scenario.old[0][WEIGHTS_FILE] in hash_files(repository.folder, everything=True).values()


def test_killed_init_can_be_run_again(directory):
    before = hash_files(directory)
    for step_index in itertools.count():
        shutil.rmtree(directory / ".ledger", ignore_errors=True)
        if not kill_at_step(step_index, lambda: ledger.init(directory)):
            break
        result = run_command("init", directory)
        assert result.code == 0 or "ledger commit" in result.err
        assert hash_files(directory) == before and ledger.verify(directory, deep=True).ok


@pytest.mark.parametrize("exists", [False, True])
def test_killed_copy_is_cleared_by_the_next_attempt(directory, tmp_path, exists):
    (target := tmp_path / "out" / "copy").parent.mkdir()
    if exists:
        target.mkdir()
    assert kill_at_step(25, lambda: ledger.init(target, directory)) and any(target.parent.rglob(".partial-*"))
    assert ledger.init(target, directory).verify(deep=True).ok and not any(target.parent.rglob(".partial-*"))


def test_eight_writers_make_one_chain(repository):
    def write_and_tag(name):
        for _ in range(3):
            while True:
                with suppress(ledger.StaleHead):
                    increment_tensors(repository, name, "h") if name != "h" else increment_tensors(repository, "h")
                    break
        repository.tag(f"done-{name}")

    children = [run_in_child(lambda name=name: write_and_tag(name)) for name in "abcdefgh"]
    while_writing = [repository.verify().ok for _ in range(5)]
    assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 8 and all(while_writing)
    assert np.allclose(repository.read("h"), make_weights()["h"] + 24, atol=1e-4)
    assert repository.head.number == 32 and len(repository.tags()) == 8 and repository.verify(deep=True).ok
