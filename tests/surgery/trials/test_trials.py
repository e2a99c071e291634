"""Declarations, verdicts and reports."""

import json
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.image import imread
from scipy import stats
from torch.nn.utils import prune

import ledger
from ledger import Criterion
from surgery import (
    AfterStep,
    Arm,
    Metric,
    Schedule,
    SetLearningRate,
    Specimen,
)
from surgery.data.digests import compute_digest
from tests.surgery.trials.builders import (
    Net,
    add_block,
    compute_errors,
    make_examples,
    make_training,
    make_trial,
    read_attempts,
    shift_bias,
)


def test_passing_arm_is_kept_and_reported(specimen, tmp_path):
    result = make_trial(Arm.apply("new", add_block), training=make_training(steps=80)).run(
        specimen, tmp_path / "out", "new"
    )
    assert result.passed and len(specimen.model.blocks) == 1
    untrained = Net()
    add_block(SimpleNamespace(model=untrained))
    reopened = Specimen.open(tmp_path / "net", untrained)
    assert compute_errors(reopened.model, make_examples(2)).tolist() == pytest.approx(
        result.values["new"]["error"], abs=1e-5
    )

    report = json.loads((tmp_path / "out/result.json").read_text())
    assert report["passed"] is True and report["values"]["new"]["error"] == result.values["new"]["error"].tolist()
    figure, difference = result.plot(), result.figures["error[new-control]"]
    (axes,) = figure.axes
    point, _, (interval,) = axes.containers[0]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["error[new-control]"]
    assert list(point.get_xdata()) == [difference.value]
    assert interval.get_segments()[0][:, 0] == pytest.approx([difference.low, difference.high])
    figure.savefig(tmp_path / "expected.png")
    assert np.array_equal(imread(tmp_path / "out/result.png"), imread(tmp_path / "expected.png"))


def test_interval_equals_scipys_paired_interval(specimen):
    result = make_trial().run(specimen)
    expected = stats.ttest_rel(result.values["new"]["error"], result.values["control"]["error"]).confidence_interval()
    actual = result.figures["error[new-control]"]
    assert (actual.low, actual.high) == pytest.approx(tuple(expected))


def test_declaration_is_signed_before_any_measurement(specimen):
    logs = []

    def measure(model, data):
        logs.append([record.kind for record in specimen.ledger.log()])
        return compute_errors(model, data)

    make_trial(metric=Metric("error", measure, make_examples(2))).run(specimen)
    assert logs[0] == ["init", "trial-declared", "trial-started"]


def test_failed_attempts_are_recorded_and_numbered(specimen):
    before, state = specimen.ledger.head.state, torch.get_rng_state()
    failing = make_trial(criterion=Criterion("error[new]", "<", 0), training=make_training())
    first, second = failing.run(specimen, keep="new"), failing.run(specimen)
    assert [(attempt.number, attempt.outcome) for attempt in read_attempts(specimen)] == [(1, "failed"), (2, "failed")]
    assert first.figures == second.figures and "attempt 2" in str(second)
    assert specimen.ledger.head.state == before and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "changed",
    [
        {"criterion": Criterion("error[new-control].high", "<", 100)},
        {"metric": Metric("error", compute_errors, make_examples(3), "lower")},
        {"metric": Metric("error", lambda model, data: -compute_errors(model, data), make_examples(2), "lower")},
        {"seed": 1},
    ],
)
def test_changed_declaration_is_refused(specimen, changed):
    make_trial().run(specimen)
    head = specimen.ledger.head
    with pytest.raises(ledger.Refused, match="record 1"):
        make_trial(**changed).run(specimen)
    assert specimen.ledger.head == head


def test_verdict_lists_earlier_trials_of_the_same_weights(specimen):
    make_trial().run(specimen)
    with specimen.ledger.change("describe") as change:
        change.write_file("README.md", b"x")
    renamed = make_trial(
        Arm.apply("new", shift_bias), Arm.apply("other", add_block), criterion=Criterion("error[new]", "<", 100)
    )
    result = replace(renamed, name="again").run(specimen, keep="new")
    assert result.attempt.earlier == ["t"] and str(result).splitlines()[1].endswith(": t")
    assert replace(make_trial(), name="on other weights").run(specimen).attempt.earlier == []


AMOUNT = 1


def test_function_digest_covers_bound_and_referenced_values(monkeypatch):
    class Shift:
        def __init__(self, amount):
            self.amount = amount

        def __call__(self, specimen): ...

    def read_global(specimen):
        return [AMOUNT for _ in specimen]

    def compute_digests(amount):
        monkeypatch.setitem(globals(), "AMOUNT", amount)
        array, namespace = np.array([amount]), {}
        exec(f"def interactive(specimen): return {amount}", namespace)
        bound = partial(read_global, [amount]), partial(compute_errors, (shift_bias, add_block)[amount])
        named = read_global, lambda _: array, lambda _, *, by=amount: by, Shift(amount), namespace["interactive"]
        return [compute_digest(function) for function in (*bound, *named)]

    assert compute_digests(0) == compute_digests(0) and not set(compute_digests(0)) & set(compute_digests(1))


def test_interrupt_after_the_verdict_keeps_the_verdict(specimen, monkeypatch):
    conclude = ledger.conclude_attempt

    def conclude_and_interrupt(*arguments):
        conclude(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr("ledger.conclude_attempt", conclude_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        make_trial(criterion=Criterion("error[new]", "<", 0)).run(specimen)
    assert [attempt.outcome for attempt in read_attempts(specimen)] == ["failed"]


def test_rollback_skips_undone_arms_and_steps_through_the_kept_arm(specimen):
    repository, original = specimen.ledger, specimen.record.state
    shift_bias(specimen)
    base = specimen.commit("shift").state
    result = make_trial(criterion=Criterion("error[new]", "<", 100), training=make_training()).run(specimen, keep="new")
    assert result.kept == repository.head and f"rollback --to {result.attempt.start.number}" in str(result)
    untrained = result.to_json()["arms"]["new"]["intervention"]["state"]
    assert [repository.rollback().state for _ in range(3)] == [untrained, base, original]


def test_verdict_that_contradicts_its_criteria_is_an_integrity_error(specimen):
    failed = make_trial(criterion=Criterion("error[new]", "<", 0)).run(specimen).attempt
    with specimen.ledger.change("again", kind="trial-started", details=failed.start.details) as start:
        pass
    assert read_attempts(specimen)[1].outcome == "unfinished"
    details = failed.end.details | {"passed": True, "attempt": start.record.digest}
    with specimen.ledger.change("passed", kind="trial-verdict", details=details) as verdict:
        pass
    with pytest.raises(ledger.IntegrityError, match=f"record {verdict.record.number} "):
        read_attempts(specimen)


def test_pruned_layer_is_measured_with_its_current_mask():
    model = Net().requires_grad_(False)
    prune.identity(model.head, "weight")
    model.head.weight_mask.zero_()
    assert Metric("error", compute_errors, make_examples(2))(model) == pytest.approx(
        compute_errors(model, make_examples(2)).numpy(), abs=1e-5
    )


def test_metric_arms_may_be_a_string_but_not_empty():
    assert Metric("error", compute_errors, make_examples(2), arms="new").arms == ("new",)
    with pytest.raises(ledger.UsageError, match="error"):
        Metric("error", compute_errors, make_examples(2), arms=[])


@pytest.mark.parametrize(("values", "error"), [(np.full(64, np.nan), ledger.Refused), (np.zeros(3), ledger.UsageError)])
def test_invalid_metric_values_give_no_verdict(specimen, values, error):
    with pytest.raises(error, match="error"):
        make_trial(metric=Metric("error", lambda *_: values, make_examples(2))).run(specimen)
    assert read_attempts(specimen)[0].figures == {}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arms": [Arm.apply("new", shift_bias), Arm.apply("control", shift_bias)]}, "control"),
        ({"arms": [Arm.control(), Arm.control()]}, "name"),
        ({"criteria": []}, "criterion"),
        ({"criteria": [Criterion("error[old]", "<", 0)]}, r"error\[old\]"),
        ({"arms": [Arm.control(), Arm.apply("new", Schedule(AfterStep(0, SetLearningRate(0))))]}, "0 training steps"),
    ],
)
def test_invalid_trial_is_not_signed(specimen, change, message):
    with pytest.raises(ledger.UsageError, match=message):
        replace(make_trial(), **change).run(specimen)
    assert specimen.ledger.head.number == 0


def test_control_arm_rejects_an_intervention():
    with pytest.raises(ledger.UsageError):
        Arm("control", "control", shift_bias)


def test_shadow_arm_that_differs_from_its_apply_arm_gives_no_verdict(specimen):
    amounts = [1, 2]

    def shift_differently(fork):
        fork.model.head.bias.data += amounts.pop()

    with pytest.raises(ledger.Refused, match=r"dry.*new"):
        make_trial(Arm.shadow("dry", shift_differently), Arm.apply("new", shift_differently)).run(specimen)
