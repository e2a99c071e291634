"""A kill at any step of a push, a pull or a clone leaves the old state or the new one, and a retry completes it."""

import itertools
import shutil

import pytest

import ledger
from tests.ledger.crashes import Scenario, kill_at_step
from tests.ledger.helpers import increment_tensors
from tests.ledger.remotes.helpers import take_snapshot


def test_kill_at_every_step_of_a_push(team, tmp_path, monkeypatch):
    increment_tensors(team.ours, "a", "b")
    pristine, outcomes = shutil.copytree(team.url, tmp_path / "pristine"), []
    for step_index in itertools.count():
        shutil.rmtree(team.url)
        shutil.copytree(pristine, team.url)
        if not kill_at_step(step_index, lambda: team.ours.push(team.url, accept=True)):
            break
        clone = ledger.clone(team.url, tmp_path / f"clone-{step_index}", accept=True)
        outcomes.append(clone.head.number)
        team.ours.push(team.url)
        clone.pull(team.url)
        assert take_snapshot(clone) == take_snapshot(team.ours) and clone.verify(deep=True).ok
    assert len(outcomes) > 8 and outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.parametrize("has_local_record", [False, True], ids=["fast-forward", "rebase"])
def test_kill_at_every_step_of_a_pull(team, has_local_record):
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "a")
        theirs.tag("v1")
    if has_local_record:
        increment_tensors(team.ours, "b")
    histories = {"old": team.ours.log()}
    scenario, outcomes = Scenario(team.ours, lambda repository: repository.pull(team.url)), []
    histories["new"] = team.ours.log()
    for step_index in itertools.count():
        scenario.reset()
        if not kill_at_step(step_index, scenario.action):
            break
        outcomes.append(scenario.recover_and_classify())
        assert team.ours.log() == histories[outcomes[-1]]
        if step_index % 4 == 0:
            scenario.action()
            assert team.ours.log() == histories["new"]
    assert len(outcomes) > 10 and outcomes == sorted(outcomes, reverse=True) and set(outcomes) == {"old", "new"}


def test_kill_at_steps_of_a_clone(team, tmp_path):
    increment_tensors(team.ours, "a")
    team.ours.push(team.url)
    for step_index in itertools.count(0, 5):
        target = tmp_path / f"clone-{step_index}"
        if not kill_at_step(step_index, lambda target=target: ledger.clone(team.url, target)):
            break
        clone = ledger.open(target) if target.exists() else ledger.clone(team.url, target)
        assert take_snapshot(clone) == take_snapshot(team.ours) and clone.verify(deep=True).ok
    assert step_index > 30
