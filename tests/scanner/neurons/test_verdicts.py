import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

from ledger import UsageError
from scanner import Probe, Settings, read_probes
from scanner.neurons.probes import build_design
from scanner.neurons.verdicts import Observation, Verdict, classify_neurons


def classify_dense(design, magnitudes, widths, ablated=None):
    observations = (Observation(row, np.ones(len(widths), bool)) for row in magnitudes)
    return classify_neurons(design, observations, [[width] for width in widths], Settings(), ablated)


def build_probes(first_count, second_count, group_size=1):
    counts = {"a": first_count, "b": second_count}
    return [
        Probe(f"{label}{i}", label, f"{label}{i // group_size}")
        for label, count in counts.items()
        for i in range(count * group_size)
    ]


def test_each_abstention_has_its_reason():
    design = build_design(build_probes(40, 40))
    first = np.array([unit.class_index == 0 for unit in design.units])
    half = np.array([unit.half == 0 for unit in design.units])
    magnitudes = np.random.default_rng(1).uniform(1, 2, (80, 200))
    magnitudes[first, :10] += 2
    magnitudes[~first, 10:20] += 2
    magnitudes[:, 20] = 0
    magnitudes[:, 21] = 1e-12 * magnitudes[:, 0]
    magnitudes[3, 22], magnitudes[4, 23] = np.nan, np.inf
    magnitudes[first, 24] += 2
    magnitudes[first & half, 25] += 9
    # In the second layer one neuron has a true effect, among many on which the halves contradict each other.
    magnitudes[first, 100] += 2
    magnitudes[first & half, 101:150] += 2
    magnitudes[~first & ~half, 101:150] += 2

    findings = classify_dense(design, magnitudes, [100, 100], ablated=np.arange(200) == 24)
    expected = np.full(200, Verdict.NOT_SIGNIFICANT)
    expected[:10], expected[10:20] = Verdict.FIRST_CLASS, Verdict.SECOND_CLASS
    expected[[20, 21, 24]], expected[[22, 23]] = Verdict.DEAD, Verdict.NOT_FINITE
    expected[25], expected[100] = Verdict.HALVES_DISAGREE, Verdict.LAYER_UNRELIABLE
    np.testing.assert_array_equal(findings.verdict, expected)


@pytest.mark.parametrize(("first", "second", "group_size"), [(8, 8, 1), (32, 32, 1), (10, 60, 1), (8, 8, 4)])
def test_classes_that_do_not_differ_rarely_get_a_label(first, second, group_size):
    design, rng = build_design(build_probes(first, second, group_size)), np.random.default_rng(0)

    def labels_any_neuron():
        # Skewed, as real magnitudes are, and nearly alike within a group.
        magnitudes = np.repeat(rng.lognormal(0, 1.5, (first + second, 400)), group_size, axis=0)
        return (
            classify_dense(design, magnitudes * rng.uniform(1, 1.1, magnitudes.shape), [200, 200]).verdict < 2
        ).any()

    assert sum(labels_any_neuron() for _ in range(100)) <= 5


def test_a_label_needs_positive_attribution_in_both_halves_if_its_class_has_answers():
    design = build_design(build_probes(40, 40))
    first, half = np.array([(unit.class_index == 0, unit.half == 0) for unit in design.units]).T
    magnitudes, attributions = np.random.default_rng(0).uniform(1, 2, (80, 50)), np.ones((80, 50))
    magnitudes[first, :3] += 2
    magnitudes[~first, 3] += 2
    attributions[:, [1, 3]], attributions[half, 2] = -1, -0.5
    observations = [
        Observation(row, np.ones(1, bool), attribution if has_answer else None)
        for row, attribution, has_answer in zip(magnitudes, attributions, first, strict=True)
    ]
    findings = classify_neurons(design, observations, [[50]], Settings())
    expected = [Verdict.FIRST_CLASS, *[Verdict.ATTRIBUTION_NOT_POSITIVE] * 2, Verdict.SECOND_CLASS]
    assert findings.verdict.tolist() == expected + [Verdict.NOT_SIGNIFICANT] * 46
    np.testing.assert_array_equal(findings.attribution[:, :3], [[1, -1, 0.25], [np.nan] * 3])


def test_an_expert_is_tested_on_its_own_tokens_and_abstains_with_too_few():
    design, rng = build_design(build_probes(60, 60)), np.random.default_rng(0)
    first = np.array([unit.class_index == 0 for unit in design.units])
    # Expert 0 gets both classes, expert 1 mostly the first, expert 2 only the first, and expert 3 no token.
    is_routed = rng.random((120, 4)) < np.where(first[:, None], [0.6, 1, 1, 0], [0.6, 0.3, 0, 0])
    magnitudes = rng.uniform(1, 2, (120, 80))
    magnitudes[first, 5] += 2
    magnitudes *= np.repeat(is_routed, 20, axis=1)
    findings = classify_neurons(design, map(Observation, magnitudes, is_routed), [[], [20] * 4], Settings())

    expected = np.repeat([Verdict.NOT_SIGNIFICANT, Verdict.TOO_FEW_TOKENS], 40)
    expected[5] = Verdict.FIRST_CLASS
    np.testing.assert_array_equal(findings.verdict, expected)
    samples = [magnitudes[is_routed[:, 1] & mask, 20:40] for mask in (first, ~first)]
    np.testing.assert_allclose(findings.t[20:40], stats.ttest_ind(*samples, equal_var=False).statistic)
    np.testing.assert_array_equal(findings.observations, [is_routed[first].sum(0), is_routed[~first].sum(0)])


def test_experts_that_differ_only_in_routing_rarely_get_a_label():
    design, rng = build_design(build_probes(24, 72)), np.random.default_rng(0)
    class_indices = [unit.class_index for unit in design.units]

    def labels_any_neuron():
        is_routed = rng.random((96, 8)) < rng.random((2, 8))[class_indices]
        magnitudes = rng.lognormal(0, 1.5, (96, 400)) * np.repeat(is_routed, 50, axis=1)
        return (
            classify_neurons(design, map(Observation, magnitudes, is_routed), [[50] * 8], Settings()).verdict < 2
        ).any()

    assert sum(labels_any_neuron() for _ in range(60)) <= 3


def test_a_group_counts_as_one_observation():
    design = build_design(build_probes(10, 10, 6))
    magnitudes = np.repeat(np.random.default_rng(0).uniform(1, 2, (20, 50)), 6, axis=0)
    assert classify_dense(design, magnitudes, [50]).df.max() <= 18


def test_memory_does_not_grow_with_the_prompts():
    def measure_peak_memory(count):
        design, rng = build_design(build_probes(count, count)), np.random.default_rng(0)
        tracemalloc.start()
        classify_dense(design, (rng.random(20_000) for _ in design.units), [20_000])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_memory(200) < 1.2 * measure_peak_memory(10)


def test_halves_are_balanced_and_never_split_a_group():
    probes = read_probes()
    design, halves = build_design(probes), defaultdict(set)
    for unit in design.units:
        halves[unit.probes[0].group].add(unit.half)
    assert sorted(map(tuple, halves.values())) == [(0,)] * 64 + [(1,)] * 64
    assert build_design([*reversed(probes), probes[0]]) == design != build_design(probes, seed=1)


def test_labels_and_groups_match_in_any_case_and_unicode_form():
    assert Probe("x", " SINTA\u0301TICO", 0) == Probe("x", "sintático", "0")


def test_built_in_classes_are_paired_by_last_word_and_close_in_length():
    probes = read_probes()
    factual, syntactic = (
        [probe.prompt.split() for probe in probes if probe.label == label] for label in ("factual", "syntactic")
    )
    assert [words[-1].split("-")[-1] for words in factual] == [words[-1].split("-")[-1] for words in syntactic]
    assert abs(sum(map(len, factual)) / sum(map(len, syntactic)) - 1) < 0.06


@pytest.mark.parametrize(
    ("probes", "named_value"),
    [
        (build_probes(7, 30), "'a' has 7"),
        (build_probes(2, 2, 30), "'a' has 2"),
        (build_probes(9, 0), "1: 'a'"),
        ([*build_probes(9, 9), Probe("c", "c")], "3: 'a', 'b', 'c'"),
        ([*build_probes(9, 9), Probe("a0", "B")], "'a0'"),
        ([*build_probes(9, 0), Probe("x", "Abstain")], "'abstain'"),
    ],
)
def test_unusable_probes_are_refused(probes, named_value):
    with pytest.raises(UsageError, match=named_value):
        build_design(probes)


@pytest.mark.parametrize("options", [{"alpha": 0}, {"half_level": float("nan")}, {"min_kappa": 2}, {"seed": -1}])
def test_settings_out_of_range_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        Settings(**options)
