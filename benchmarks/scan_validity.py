"""Validate the scanner's labels with shuffled classes, disjoint prompts, and ablation of the labelled neurons.

    python -m benchmarks.scan_validity MODEL COUNTERFACT_JSON BLIMP_JSONL

MODEL is a directory or a Hub id. The two data sets aren't used in the scan whose neurons are ablated.
"""

import argparse
import dataclasses
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

import ledger
import scanner
import surgery
from scanner import Probe
from scanner.neurons.activations import compute_activations
from scanner.neurons.probes import build_design
from scanner.neurons.scan import encode_answers, encode_probes
from scanner.neurons.verdicts import Verdict, classify_neurons
from surgery.data.fact_files import read_cases, read_controls
from surgery.data.tokenization import TextEncoder
from surgery.evaluation.predictions import score_answers
from surgery.models.neurons import StoredNeurons
from surgery.runtime.runner import ModelRunner

SHUFFLE_COUNT, TOP_COUNT, DRAW_COUNT, PROMPT_COUNT = 200, 200, 5, 300


class CachedScanner:
    """Each prompt goes through the model once, and its activations are cached."""

    def __init__(self, tracked_model):
        self.adapter = tracked_model.adapter
        self.encoder = TextEncoder(tracked_model.tokenizer, self.adapter.context_length)
        self.widths, self.observations = StoredNeurons(tracked_model.ledger).widths, {}

    def classify_probes(self, probes):
        new = sorted((p for p in probes if p.prompt not in self.observations), key=lambda p: -len(p.prompt))
        rows, answers = encode_probes(self.encoder, new) if new else [], encode_answers(self.encoder, new)
        observations = compute_activations(self.adapter, self.widths, rows, answers)
        self.observations |= zip((probe.prompt for probe in new), observations, strict=True)
        design = build_design(probes)
        layers = [[n for key, n in self.widths.items() if key.layer == layer.index] for layer in self.adapter.layers]
        return classify_neurons(
            design, (self.observations[p.prompt] for p in design.probes), layers, scanner.Settings()
        )

    def count_false_positives(self, probes):
        """How many runs label any neuron, and how many find any significant, when the labels are random."""
        rng, labels, counts = random.Random(0), [probe.label for probe in probes], np.zeros(2, int)
        for _ in range(SHUFFLE_COUNT):
            rng.shuffle(labels)
            shuffled = [dataclasses.replace(probe, label=label) for probe, label in zip(probes, labels, strict=True)]
            findings = self.classify_probes(shuffled)
            counts += (findings.verdict < 2).any(), np.isin(findings.verdict, (0, 1, 5, 6, 8)).any()
        return {"runs": SHUFFLE_COUNT, "any_label": int(counts[0]), "any_significant": int(counts[1])}

    def measure_sign_agreement(self, scanned, disjoint):
        first, second = self.classify_probes(scanned), self.classify_probes(disjoint)
        labelled = first.verdict < 2
        same = np.sign(first.t[labelled]) == np.sign(second.t[labelled])
        return {"labelled": int(labelled.sum()), "kept_percent": round(100 * same.mean(), 1) if len(same) else None}


def sample_matched_neurons(catalog, selected, generator):
    """For each selected neuron, a random one of its layer from the 20 others that are nearest in mean magnitude."""
    magnitudes, taken, drawn = catalog.means.mean(0), np.isin(np.arange(len(catalog)), selected), []
    for index in selected:
        candidates = np.flatnonzero((catalog.layer == catalog.layer[index]) & ~taken)
        drawn.append(generator.choice(candidates[np.argsort(np.abs(magnitudes[candidates] - magnitudes[index]))[:20]]))
        taken[drawn[-1]] = True
    return np.array(drawn)


def measure_ablation(tracked_model, encoder, catalog, facts, grammar):
    """The decrease in an answer's log-probability, in nats, through `surgery.ablate` and a rollback each time."""
    facts, grammar = ([encoder.encode_question(p.prompt, p.answer) for p in probes] for probes in (facts, grammar))

    def score_questions(questions):
        scores = score_answers(ModelRunner(tracked_model.adapter, torch.float32), questions)
        return np.array([a.log_probability * len(q.answer) for a, q in zip(scores, questions, strict=True)])

    def score_ablated(neurons, *sets):
        surgery.ablate(tracked_model.ledger.folder, catalog.places(neurons))
        scores = [score_questions(questions) for questions in sets]
        tracked_model.rollback()
        return scores

    def estimate_cost(before, ablated):
        decreases = before - ablated
        return {"mean": round(decreases.mean(), 4), "error": round(decreases.std(ddof=1) / len(decreases) ** 0.5, 4)}

    def measure_selection(top):
        if not len(top):
            return {"neurons": 0}
        top_facts, top_grammar = score_ablated(top, facts, grammar)
        generator = np.random.default_rng(0)
        draws = [score_ablated(sample_matched_neurons(catalog, top, generator), facts)[0] for _ in range(DRAW_COUNT)]
        return {
            "neurons": len(top),
            "facts": estimate_cost(base_facts, top_facts),
            "grammar": estimate_cost(base_grammar, top_grammar),
            "facts_with_random_neurons": estimate_cost(base_facts, np.mean(draws, axis=0)),
            "each_random_draw": [round((base_facts - draw).mean(), 4) for draw in draws],
        }

    base_facts, base_grammar = score_questions(facts), score_questions(grammar)
    # What a scan with `attribution=False` labels factual, in its order.
    active = np.flatnonzero(np.isin(catalog.verdict, (0, Verdict.ATTRIBUTION_NOT_POSITIVE)) & (catalog.t > 0))
    return {
        "prompts": [len(facts), len(grammar)],
        "with_attribution": measure_selection(catalog.select("factual", top=TOP_COUNT)),
        "activity_alone": {"labelled": len(active)}
        | measure_selection(active[np.argsort(-catalog.t[active])][:TOP_COUNT]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "counterfact", "blimp"):
        parser.add_argument(name)
    parser.add_argument("--skip", type=int, default=0, help="leave out this many rows at the start of each data set")
    args = parser.parse_args()
    cases, controls = read_cases(args.counterfact), {control.prompt: control for control in read_controls(args.blimp)}
    rows = slice(args.skip, args.skip + PROMPT_COUNT)
    facts = [Probe(case.fact.prompt, "factual", answer=case.old_answer) for case in cases[rows]]
    grammar = [Probe(row.prompt, "syntactic", answer=row.answer) for row in list(controls.values())[rows]]

    built_in = scanner.read_probes()
    even, odd = ([probe for probe in built_in if int(probe.group[3:]) % 2 == parity] for parity in (0, 1))
    with tempfile.TemporaryDirectory() as scratch:
        tracked_model = surgery.open(ledger.init(Path(scratch) / "model", args.model).folder)
        catalog, cached_scanner = scanner.scan(tracked_model), CachedScanner(tracked_model)
        results = {
            "labels": catalog.summarize()["labels"],
            "shuffled": cached_scanner.count_false_positives(built_in),
            "even_pairs_to_odd": cached_scanner.measure_sign_agreement(even, odd),
            "odd_pairs_to_even": cached_scanner.measure_sign_agreement(odd, even),
            "built_in_to_data_sets": cached_scanner.measure_sign_agreement(built_in, facts + grammar),
            "data_sets_to_their_other_rows": cached_scanner.measure_sign_agreement(
                facts[::2] + grammar[::2], facts[1::2] + grammar[1::2]
            ),
            "silencing": measure_ablation(tracked_model, cached_scanner.encoder, catalog, facts, grammar),
        }
        tracked_model.ledger.verify().require()
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
