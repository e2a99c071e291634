"""Pull when both sides have moved."""

import random

import numpy as np
import pytest

import ledger
from ledger.storage.record_archive import RecordArchive
from tests.ledger.helpers import (
    are_identical,
    increment_tensors,
    load_checkpoint,
    make_weights,
    run_command,
)
from tests.ledger.remotes.helpers import attach_text, take_snapshot


def push_increment(team, *names):
    with team.push_as_bob() as theirs:
        return increment_tensors(theirs, *names)


def make_incremented(names):
    return {name: values + 1 if name in names else values for name, values in make_weights().items()}


def write_file(repository, path, data):
    with repository.change(f"write {path}") as change:
        change.write_file(path, data)


def test_local_records_go_on_top(team):
    remote_record, original = push_increment(team, "a"), increment_tensors(team.ours, "b")
    write_file(team.ours, "README.md", b"text")
    assert run_command("push", team.ours.folder, team.url).code == 1
    result = team.ours.pull(team.url)
    assert (result.rebased, result.ahead) == ({1: 2, 2: 3}, 2)
    assert team.ours.record(1) == remote_record
    copy = team.ours.record(2)
    assert (copy.message, copy.time, copy.key, copy.tensors) == (
        "bump b",
        original.time,
        team.our_key,
        original.tensors,
    )
    assert copy.rebased_from == {"digest": original.digest, "number": 1, "key": team.our_key}
    assert are_identical(load_checkpoint(team.ours.folder), make_incremented("ab"))
    team.ours.gc()
    assert original.digest in {record.digest for record in RecordArchive(team.ours.folder).read_records()}
    team.assert_converges()


def test_overlap_is_named_and_a_rollback_resolves_it(team):
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "a", "b")
        write_file(theirs, "README.md", b"theirs")
    increment_tensors(team.ours, "b", "c")
    write_file(team.ours, "README.md", b"ours")
    team.ours.tag("mine")
    expected, state = take_snapshot(team.ours), team.ours.head.state
    with pytest.raises(ledger.OverlapError) as caught:
        team.ours.pull(team.url)
    assert caught.value.names == ["b", "file README.md"] and take_snapshot(team.ours) == expected
    assert run_command("pull", team.ours.folder, team.url).code == 1
    team.ours.rollback(to=0)
    team.ours.pull(team.url)
    assert are_identical(load_checkpoint(team.ours.folder), make_incremented("ab"))
    assert team.ours.record("mine").state == state
    team.assert_converges()


def test_tags_name_the_same_weights(team, tmp_path):
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "a")
        theirs.tag("theirs")
    team.ours.tag("base")
    increment_tensors(team.ours, "b")
    team.ours.tag("ours")
    increment_tensors(team.ours, "c")
    team.ours.pull(team.url)
    for tag, names in {"base": "", "theirs": "a", "ours": "b", None: "abc"}.items():
        assert are_identical(load_checkpoint(team.ours.checkout(tmp_path / f"out-{tag}", tag)), make_incremented(names))
    assert [record.message for record in team.ours.lineage()][:-1] == ["bump c", "bump b", "bump a"]
    assert [record.message for record in team.ours.lineage("ours")][:-1] == ["bump b"]
    team.assert_converges()


def test_conflicting_tag_is_refused_until_it_is_renamed(team):
    with team.push_as_bob() as theirs:
        their_state = increment_tensors(theirs, "a").state
        theirs.tag("best")
    our_state = increment_tensors(team.ours, "b").state
    team.ours.tag("best")
    with pytest.raises(ledger.OverlapError, match="tag best"):
        team.ours.pull(team.url)
    assert run_command("pull", team.ours.folder, team.url, "--rename-tag", "best", "alice-best").code == 0
    assert (team.ours.record("best").state, team.ours.record("alice-best").state) == (their_state, our_state)


def test_certificates_follow_their_sources(team):
    push_increment(team, "a")
    increment_tensors(team.ours, "b")
    with team.ours.change("copy") as change:
        change.copy("c", team.ours.source("a"))  # The remote has replaced this source since.
        change.copy("d", team.ours.source("b"))
    team.ours.pull(team.url)
    sources = {c.name: c.certificate["parts"][0]["source"]["revision"] for c in team.ours.head.tensors}
    assert sources == {"c": 0, "d": 2}
    team.assert_converges()


def test_derivations_follow_their_parents(team):
    push_increment(team, "a")
    increment_tensors(team.ours, "b")
    tensor = team.ours.tensors()["b"]
    leaf = {"origin": "self", "revision": 1, "file": tensor.file, "name": "b"} | tensor.to_json()
    details = {"made_with": "unknown", "made": {"b": {"op": "double", "inputs": [leaf]}}}
    with team.ours.change("double", details=details) as change:
        change.write("b", 2 * change.read("b"))
    team.ours.pull(team.url)
    assert team.ours.head.details["made"]["b"]["inputs"] == [leaf | {"revision": 2}]
    team.assert_converges()


def test_rollback_of_a_shared_change(team):
    increment_tensors(team.ours, "a")
    team.ours.push(team.url)
    push_increment(team, "b")
    team.ours.rollback()
    team.ours.pull(team.url)
    assert are_identical(load_checkpoint(team.ours.folder), make_incremented("b"))
    team.assert_converges()


def declare_and_start(repository):
    arms = [{"name": "control", "kind": "control"}, {"name": "real", "kind": "apply"}]
    metrics = [{"name": "loss", "arms": ["control", "real"]}]
    declaration = ledger.Declaration("trial", arms, metrics, [ledger.Criterion("loss[real]", "<", 1)], {}, 0.95)
    return ledger.start_attempt(repository, ledger.declare_trial(repository, declaration, {}))


def test_measurements_stay_with_the_weights_that_they_describe(team):
    push_increment(team, "a")
    state = increment_tensors(team.ours, "b").state
    ledger.abort_attempt(team.ours, declare_and_start(team.ours), ValueError())
    attach_text(team.ours, b"scan")
    team.ours.pull(team.url)
    (attempt,) = ledger.read_trials(team.ours)["trial"].attempts
    assert (attempt.outcome, attempt.start.state) == ("aborted", state)
    (scan,) = (record for record in team.ours.log() if record.message == "private")
    assert scan.state == state and team.ours.attachment(scan, "facts") == b"scan"
    team.assert_converges()


def test_trials_of_one_name_are_refused(team):
    with team.push_as_bob() as theirs:
        declare_and_start(theirs)
    increment_tensors(team.ours, "a")
    declare_and_start(team.ours)
    with pytest.raises(ledger.Refused, match="trial"):
        team.ours.pull(team.url)


def test_record_that_someone_else_rebased_is_recognized(team, tmp_path):
    third = ledger.clone(team.url, tmp_path / "third")
    increment_tensors(third, "c")
    third.push(team.url)
    with team.switch_to_bob():
        increment_tensors(team.theirs, "a")
        team.theirs.bundle(tmp_path / "bundle")
        increment_tensors(team.theirs, "a")
    team.ours.pull(tmp_path / "bundle")
    team.ours.pull(team.url)
    assert (team.ours.head.author, team.ours.head.rebased_from["key"]) == ("bob", team.their_key)
    team.ours.push(team.url)
    with team.switch_to_bob():
        assert team.theirs.pull(team.url).rebased == {2: 3}
        assert np.array_equal(team.theirs.read("a"), make_weights()["a"] + 1 + 1)


def test_outdated_copy_of_the_weights_is_refused(team):
    push_increment(team, "a")
    directory = team.ours.folder
    (directory / "consolidated.safetensors").write_bytes((directory / "model.safetensors").read_bytes())
    team.ours.commit("second copy")
    with pytest.raises(ledger.Refused, match="consolidated"):
        team.ours.pull(team.url)


def test_file_that_is_a_directory_on_the_other_side_is_refused(team):
    with team.push_as_bob() as theirs:
        write_file(theirs, "notes/first", b"text")
    write_file(team.ours, "notes", b"text")
    with pytest.raises(ledger.Refused, match="notes"):
        team.ours.pull(team.url)


def test_local_endorsement_is_not_signed_again(team):
    push_increment(team, "a")
    increment_tensors(team.ours, "b")
    ledger.Keyring().rotate()
    with team.switch_to_bob():
        leaked = ledger.Keyring().rotate()
        ledger.Keyring().trust(team.our_key)
        increment_tensors(team.ours, "c")
    ledger.Keyring().revoke(leaked)
    team.ours.endorse(1)
    with pytest.raises(ledger.Refused, match="record 2"):
        team.ours.pull(team.url)


def test_prunes_on_both_sides(team):
    state = increment_tensors(team.ours, "a").state
    team.ours.push(team.url)
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "a")
        theirs.prune([1])
    team.ours.tag("kept")
    for _ in range(2):
        increment_tensors(team.ours, "b")
    team.ours.prune([3])
    result = team.ours.pull(team.url)
    assert team.ours.head.details["revisions"] == [result.rebased[3]]
    assert team.ours.record("kept").state == state
    assert np.array_equal(team.ours.read("a", "kept"), make_weights()["a"] + 1)
    team.assert_converges()


STEPS = ["0", "1", "tag", "rollback", "measure"]


def apply_steps(repository, steps, names):
    """Returns the state of each tag."""
    tags = {}
    for index, step in enumerate(steps):
        if step == "tag":
            tags[f"{names}-{index}"] = repository.tag(f"{names}-{index}").state
        elif step == "measure":
            attach_text(repository, b"text")
        elif step != "rollback":
            increment_tensors(repository, names[int(step)])
        elif next(repository.lineage()).number:
            repository.rollback()
    return tags


def draw_steps(seed):
    rng = random.Random(seed)
    return [rng.choices(STEPS, k=count) for count in (6, 2, 2)]


@pytest.mark.parametrize(
    ("ours", "first", "second"),
    [
        (["0", "tag", "1", "rollback", "0"], ["0"], ["1", "tag"]),
        (["0", "tag", "rollback", "1"], ["tag"], ["0", "rollback"]),
        *map(draw_steps, range(1, 4)),
    ],
)
def test_disjoint_histories_combine(team, ours, first, second):
    tags = apply_steps(team.ours, ours, "ab")
    expected, messages = load_checkpoint(team.ours.folder), {r.message for r in team.ours.log() if r.kind != "tag"}
    for steps, names in ((first, "cd"), (second, "ef")):  # The second pull rebases records that were rebased before.
        with team.push_as_bob(facts=True) as theirs:
            tags |= apply_steps(theirs, steps, names)
        team.ours.pull(team.url, facts=True)
    expected |= {name: values for name, values in load_checkpoint(team.theirs.folder).items() if name not in "ab"}
    assert are_identical(load_checkpoint(team.ours.folder), expected)
    assert {name: team.ours.record(name).state for name in team.ours.tags()} == tags
    assert messages <= {record.message for record in team.ours.log()}
    assert team.ours.verify(deep=True).ok


@pytest.mark.parametrize("is_tagged", [False, True])
def test_second_copy_that_both_sides_removed_is_no_overlap(team, is_tagged):
    copy = team.ours.folder / "consolidated.safetensors"
    copy.write_bytes((team.ours.folder / "model.safetensors").read_bytes())
    team.ours.commit("add a second copy")
    team.ours.push(team.url)
    with team.push_as_bob() as theirs:
        increment_tensors(theirs, "a")
    assert increment_tensors(team.ours, "b").details["removed_copies"] == [copy.name]
    if is_tagged:
        team.ours.tag("ours")
    team.ours.pull(team.url)
    assert are_identical(load_checkpoint(team.ours.folder), make_incremented("ab")) and not copy.exists()
    team.assert_converges()
    team.ours.rollback(to=1)
    assert copy.exists()
