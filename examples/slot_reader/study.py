"""Which additions to a small head on a frozen trunk improve its accuracy?

    python examples/slot_reader/study.py --out DIR

Each addition starts at zero, and is compared with the same head trained for as long. It is kept if it passes.
A positive control, which is told the cued fact, shows whether such a trial can detect a useful addition.
DIR gets the tracked trunk, the head's ledger with every trial in it, and a report of each trial.
"""

import argparse
import json
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import head
import states
import task
import torch

import ledger
import scanner
import surgery
from ledger import Criterion

TRUNK_LAYERS = 4
MAX_BANKS = 6


@dataclass(frozen=True)
class StudyConfig:
    width: int = 128
    train: int = 6000
    test: int = 1000
    batch: int = 32
    first_steps: int = 600
    trial_steps: int = 600


TINY = StudyConfig(width=32, train=48, test=12, batch=8, first_steps=4, trial_steps=2)

SEVERANCE_CRITERIA = [Criterion("severance[added]", ">=", 1)]
ACCURACY_CRITERIA = [Criterion("wild[added-control]", ">=", 1), Criterion("severance[added]", ">=", 2)]
TURNOVER_CRITERIA = [Criterion("turnover[added].low", ">", 0.01)]


def add_sublayer(list_path, build, specimen):
    model = specimen.model
    model.get_submodule(list_path).append(surgery.Gated(build(model.width), model.width))


def compute_severance_cost(sublayer, model, data):
    baseline = head.score_prompts(model, data)
    with scanner.severed(model, sublayer):
        return baseline - head.score_prompts(model, data)


def compute_word_turnover(model, data):
    """For each prompt, how much the word states change from one pass to the next, as a share of their norm."""
    turnovers = []
    for words, mask in zip(data["states"].split(1), data["mask"].split(1), strict=True):
        rows = scanner.turnover(model, partial(run_head, words, mask), "block", part=1, mask=mask).rows
        turnovers.append(sum(row.turnover for row in rows[1:]) / len(rows[1:]))
    return turnovers


def run_head(words, mask, model):
    return model(words, mask)


class Study:
    def __init__(self, out: Path, trunk: surgery.Trunk, config: StudyConfig, seed: int) -> None:
        self.out, self.seed, self.verdicts = out, seed, {}
        clean = task.generate_prompts(config.train + config.test, wild=False, seed=seed)
        parts = clean[: config.train], clean[config.train :], task.generate_prompts(config.test, wild=True, seed=seed)
        train, self.clean, self.wild = (states.build_examples(trunk, prompts) for prompts in parts)
        self.accuracy = surgery.Metric("wild", head.score_prompts, self.wild)

        torch.manual_seed(seed)
        self.specimen = surgery.Specimen.create(out / "head", head.Head(train["states"].shape[-1] - 1, config.width))
        first = surgery.Training(train, config.first_steps, config.batch, 2e-3, trainable="*", loss=head.compute_loss)
        surgery.train(self.specimen, first, seed=seed)
        self.training = replace(first, steps=config.trial_steps)
        self.cursor = config.first_steps * config.batch

    def run_trial(self, name, list_path, build, criteria, *extra_metrics, keep="added") -> bool:
        """Try one more sublayer in the list `list_path`. The arm `keep` is adopted if it meets the criteria."""
        sublayer = f"{list_path}.{len(self.specimen.model.get_submodule(list_path))}"
        cost = surgery.Metric("severance", partial(compute_severance_cost, sublayer), self.wild, arms=["added"])
        arms = [surgery.Arm.control(), surgery.Arm.apply("added", partial(add_sublayer, list_path, build))]
        conditions = surgery.Conditions(cursor=self.cursor, seed=self.seed, training=self.training)
        trial = surgery.Trial(name, arms, [self.accuracy, cost, *extra_metrics], criteria, conditions)
        result = trial.run(self.specimen, self.out / name, keep=keep)
        print(result, end="\n\n", flush=True)
        self.print_instruments(result.specimens["added"], f"with {sublayer}")
        self.verdicts[name] = result.to_json()
        if result.passed and keep:
            self.cursor += self.training.steps * self.training.batch
        return result.passed

    def print_instruments(self, specimen: surgery.Specimen, title: str) -> None:
        list_paths = ("words.hints", "words.blocks", "block.banks", "block.mixers", "block.feedback")
        patterns = [f"{list_path}.*" for list_path in list_paths if len(specimen.model.get_submodule(list_path))]
        words, mask = self.wild["states"][:200], self.wild["mask"][:200]
        census = scanner.census(specimen, partial(run_head, words, mask), patterns, mask=mask)
        severance = scanner.severance(specimen, self.accuracy, patterns)
        print(f"The head {title}", "", census, "", severance, "", sep="\n", flush=True)

    def run(self) -> None:
        self.print_instruments(self.specimen, "as first trained")
        self.run_trial("positive-control", "words.hints", head.Hint, ACCURACY_CRITERIA, keep=None)
        self.run_trial("mixer-2", "block.mixers", head.build_slot_mixer, SEVERANCE_CRITERIA)
        for number in range(2, MAX_BANKS + 1):
            if not self.run_trial(f"bank-{number}", "block.banks", head.build_reader, SEVERANCE_CRITERIA):
                break
        self.run_trial("word-attention", "words.blocks", head.build_word_block, ACCURACY_CRITERIA)
        turnover = surgery.Metric(
            "turnover", compute_word_turnover, {name: rows[:32] for name, rows in self.wild.items()}
        )
        self.run_trial(
            "words-read-slots", "block.feedback", head.build_reader, ACCURACY_CRITERIA + TURNOVER_CRITERIA, turnover
        )

        tests = {"clean": surgery.Metric("clean", head.score_prompts, self.clean), "wild": self.accuracy}
        final = {name: metric(self.specimen.model).mean() for name, metric in tests.items()}
        print(
            *(f"{name}: {'passed' if verdict['passed'] else 'failed'}" for name, verdict in self.verdicts.items()),
            sep="\n",
        )
        print(f"The final head gets {final['clean']:.1f} points on clean prompts and {final['wild']:.1f} on wild ones.")
        self.specimen.ledger.verify().require()
        (self.out / "summary.json").write_text(
            json.dumps({"accuracy": final, "trials": self.verdicts}, indent=1) + "\n"
        )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new directory")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Hub id or a directory")
    parser.add_argument("--trunk", type=Path, help="an earlier run's DIR/trunk, to reuse its sealed states")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tiny", action="store_true", help="a few steps of a small head, as a smoke test")
    options = parser.parse_args(arguments)
    if options.out.exists() and any(options.out.iterdir()):
        parser.error(f"{options.out} isn't empty")
    directory = options.trunk or ledger.init(options.out / "trunk", options.model, thin=True).folder
    trunk = surgery.Trunk(surgery.open(directory), TRUNK_LAYERS - 1)
    Study(options.out, trunk, TINY if options.tiny else StudyConfig(), options.seed).run()


if __name__ == "__main__":
    try:
        main()
    except (ledger.LedgerError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ledger.Refused) else 2)
