"""The entries that run a model, SmolLM2-135M. Large has eight times the input of small.

A floor of tokens is the time that transformers' own modules take over the tokens that the job needs, on our faster
kernels. A pass through a share of the layers counts as that share, and a backward pass as one more. It is measured on
up to 512 tokens, and scaled beyond that. An edit decides its passes as it goes, so its floor is their matrix products.
"""

import csv
import functools
import math
import os
import re
import time
from collections import Counter
from unittest import mock

import ledger
import scanner
import surgery
from benchmarks.breadth.derived_entries import create_experts_entry, create_export_entry
from benchmarks.breadth.entries import MODEL_FREE_COMMANDS, Entry, require_every_command, time_call
from benchmarks.breadth.ledger_entries import time_copying, time_hashing
from benchmarks.ledger_speed import WEIGHTS
from scanner.cli import app as scanner_app
from surgery.cli import app as surgery_app

MODEL, DONOR = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, SUBJECT = "The Eiffel Tower is in the city of", "Eiffel Tower"
LANDMARKS = {
    "Big Ben": "Oslo",
    "The Colosseum": "Dublin",
    "The Louvre": "Vienna",
    "The Kremlin": "Madrid",
    "Taj Mahal": "Berlin",
    "The Alhambra": "Tokyo",
    "Central Park": "Rome",
    "The Prado": "Chicago",
}
MOMENT_TOKENS = 4096  # tokens for the second moments, which are measured once and outside the timings


class Floors:
    """Each method gives a floor: what it is, and a function that returns its seconds."""

    def __init__(self, scratch, directory, tokenizer):
        self.scratch, self.directory, self.tokenizer = scratch, directory, tokenizer
        self.baseline_model, self._matmul_seconds = self._load_model(), 0.0
        self._time_forward = functools.cache(self._time_forward)

    def count_tokens(self, texts):
        return sum(map(len, self.tokenizer(list(texts)).input_ids))

    def estimate_passes(self, tokens, logits=False):
        """With `logits`, every position needs them."""
        tokens = math.ceil(tokens)
        return f"{tokens:,} tokens", lambda: self._time_forward(min(tokens, 512), logits) * max(1, tokens / 512)

    def estimate_loading(self):
        return "loading", lambda: time_call(
            lambda: (self._load_model(), type(self.tokenizer).from_pretrained(self.directory))
        )

    def estimate_hashing(self, names=""):
        """Of the tensors whose names match this regular expression."""
        size = self._sum_sizes(names)
        return "hashing", lambda: time_hashing(self.directory / WEIGHTS, size, os.cpu_count())

    def estimate_copying(self, names=""):
        size = self._sum_sizes(names)
        return "copying", lambda: time_copying(self.directory / WEIGHTS, size, self.scratch / "copy")

    def estimate_decoding(self, tokens):
        ids = self.tokenizer(PROMPT, return_tensors="pt")
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
        return "stock `generate`", lambda: time_call(lambda: self.baseline_model.generate(**ids, **options))

    def estimate_bases(self, count):
        import torch

        matrix = self.baseline_model.model.layers[8].mlp.down_proj.weight.double()
        return f"{count} eigendecompositions", lambda: count * time_call(lambda: torch.linalg.eigh(matrix @ matrix.T))

    def profile_products(self, action):
        """`action`, and as its floor the time that it then spent multiplying by the model's weights."""
        import torch

        from surgery.runtime.numerics import kernels

        def time_product(*operands, product=kernels.apply_linear, threads=torch.get_num_threads()):  # noqa: B008
            start = time.perf_counter()
            result = product(*operands)
            # A product on one of several threads has only that thread's share of the machine.
            spent = (time.perf_counter() - start) * torch.get_num_threads() / threads
            self._matmul_seconds += spent
            return result

        def run_action():
            self._matmul_seconds = 0.0
            with mock.patch.object(kernels, "apply_linear", time_product):
                action()

        return run_action, ("its matrix products", lambda: self._matmul_seconds)

    def _sum_sizes(self, names):
        return sum(
            tensor.size for name, tensor in ledger.open(self.directory).tensors().items() if re.search(names, name)
        )

    def _load_model(self):
        import torch
        from transformers import AutoModelForCausalLM

        # In float32 it holds no mapping of the file, which would make each change copy that.
        return AutoModelForCausalLM.from_pretrained(self.directory, dtype=torch.float32).requires_grad_(False)

    def _time_forward(self, tokens, logits):
        import torch

        from surgery.runtime.acceleration import use_fast_kernels

        rows = math.ceil(tokens / 32)
        ids, module = (
            torch.randint(1000, (rows, tokens // rows)),
            self.baseline_model if logits else self.baseline_model.model,
        )
        with use_fast_kernels(self.baseline_model):
            return min(time_call(lambda: module(ids, use_cache=False)) for _ in range(2)) * tokens / ids.numel()


def sum_floors(*floors):
    labels = Counter(label for label, _ in floors)
    description = ", ".join(label + " twice" * (times == 2) for label, times in labels.items())
    return description, lambda: sum(measure() for _, measure in floors)


def write_table(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def create_entries(scratch, size):
    scale = 1 if size == "small" else 8
    repository = ledger.init(scratch / "model", MODEL)
    model, tracked_model = repository.folder, surgery.open(repository.folder)
    floors = Floors(scratch, model, tracked_model.tokenizer)
    passes, open_floor = floors.estimate_passes, sum_floors(floors.estimate_loading(), floors.estimate_hashing())

    facts = [
        surgery.Fact(f"{landmark} is in the city of", landmark, city) for landmark, city in [*LANDMARKS.items()][:scale]
    ]
    rows = [(fact.prompt, fact.subject, fact.target) for fact in facts]
    facts_option = f"--facts {write_table(scratch / 'facts.csv', ('prompt', 'subject', 'target'), rows)}"
    probes = sorted(scanner.read_probes(), key=lambda probe: probe.label)[:: 8 // scale]
    probe_file = write_table(scratch / "probes.csv", ("prompt", "label"), [(p.prompt, p.label) for p in probes])
    prompts = [probe.prompt for probe in probes[: 8 * scale]]
    prompts_option = f"--prompts {write_table(scratch / 'prompts.csv', ['prompt'], zip(prompts))}"
    (scratch / "text.txt").write_text(text := "\n".join(probe.prompt for probe in scanner.read_probes()))
    windows = surgery.windows(tracked_model.tokenizer, text, 32, 2 * scale)
    text_options, tokens = f"--text {scratch}/text.txt --length 32 --windows {len(windows)}", windows.numel()
    neurons = [(5, neuron) for neuron in range(8 * scale)]
    neuron_list = ",".join(f"{layer}:{neuron}" for layer, neuron in neurons)
    graft, layers = surgery.Graft(range(8, 8 + scale), DONOR), f"--layers 8-{7 + scale} --donor {DONOR}"
    (scratch / "trial.toml").write_text(
        f'name = "command"\ncriteria = ["loss[cut-control] < 9"]\n'
        f'metrics = [{{name = "loss", text = "text.txt", length = 32, windows = {len(windows)}}}]\n'
        'arms = [{name = "control", kind = "control"},'
        f'{{name = "cut", kind = "apply", ablate = {{neurons = "{neuron_list}"}}}}]'
    )

    def restore_original():
        tracked_model.rollback(to=0)

    @functools.cache
    def create_edit():
        restore_original()
        tracked_model.edit(facts, tokens=MOMENT_TOKENS)
        repository.tag("edited")

    def restore_edited():
        create_edit()
        tracked_model.rollback(to="edited")

    def ensure_scanned():
        restore_original()
        if not any(record.kind == "scan" for record in repository.log()):
            scanner.scan(tracked_model, probe_file)

    def run_trial():
        arms = [surgery.Arm.control(), surgery.Arm.apply("cut", surgery.AblateNeurons(neurons))]
        criteria = [ledger.Criterion("loss[cut-control]", "<", 9)]
        return surgery.Trial("api", arms, [surgery.Metric.loss(windows)], criteria).run(tracked_model)

    def write_and_recall():
        memory = surgery.Memory(tracked_model)
        memory.write(dict.fromkeys(prompts))
        memory.recall_many(prompts)

    def create_entry(name, options, api, floor=None, *, setup=restore_original):
        return Entry(name, f"{name} {model} {options}", api, floor, setup=setup)

    layer_count, length, pattern = (
        len(tracked_model.adapter.layers),
        floors.count_tokens([PROMPT]),
        "model.layers.2?.mlp",
    )
    answer_floor = passes(floors.count_tokens(fact.prompt for fact in facts))
    compare_floor = passes(2 * floors.count_tokens(prompts), logits=True)
    # A result that is signed for a revision needs the weights in memory to be hashed.
    instrument_floor = sum_floors(floors.estimate_hashing(), passes(tokens))
    grafted = rf"\.({'|'.join(map(str, graft.layers))})\.mlp"
    graft_floor = sum_floors(
        floors.estimate_hashing(grafted), floors.estimate_copying(grafted), *[passes(8, logits=True)] * 2
    )
    prefix, burst = 32 * scale, 8
    entries = [
        Entry("surgery.open", None, lambda: surgery.open(model), open_floor),
        create_entry(
            "surgery ask",
            f"'{PROMPT}' --tokens {8 * scale}",
            lambda: tracked_model.ask(PROMPT, 8 * scale),
            floors.estimate_decoding(8 * scale),
        ),
        create_entry(
            "surgery edit",
            f"{facts_option} --tokens {MOMENT_TOKENS}",
            *floors.profile_products(lambda: tracked_model.edit(facts, tokens=MOMENT_TOKENS)),
            setup=lambda: (create_edit(), restore_original()),
        ),
        create_entry("surgery facts", "", tracked_model.facts, answer_floor, setup=restore_edited),
        create_entry(
            "surgery eval", facts_option, lambda: tracked_model.evaluate(facts), answer_floor, setup=restore_edited
        ),
        create_entry(
            "surgery retract",
            f"--prompt '{facts[0].prompt}' --tokens {MOMENT_TOKENS}",
            *floors.profile_products(lambda: tracked_model.retract(facts[0], tokens=MOMENT_TOKENS)),
            setup=restore_edited,
        ),
        create_entry(
            "surgery compare",
            f"--from 0 --to edited {prompts_option}",
            lambda: surgery.compare(model, base=0, rev="edited", prompts=prompts),
            sum_floors(open_floor, compare_floor),
            setup=restore_edited,
        ),
        create_entry(
            "surgery calibrate",
            prompts_option,
            lambda: surgery.calibrate(model, prompts),
            sum_floors(floors.estimate_copying(), open_floor, open_floor, compare_floor),
        ),
        create_entry("surgery ablate", f"--neurons {neuron_list}", lambda: surgery.ablate(model, neurons)),
        create_entry(
            "surgery trial",
            f"--spec {scratch}/trial.toml",
            run_trial,
            sum_floors(floors.estimate_hashing(), passes(2 * tokens, logits=True)),
        ),
        create_entry("surgery trials", "", lambda: ledger.read_trials(repository)),
        create_entry(
            "surgery align", layers, lambda: surgery.alignment(tracked_model, graft), floors.estimate_bases(2 * scale)
        ),
        create_entry("surgery graft", layers, lambda: graft(tracked_model), graft_floor),
        Entry(
            "surgery.train",
            None,
            lambda: surgery.train(tracked_model, surgery.Training(windows, steps=2 * scale)),
            sum_floors(
                floors.estimate_hashing(), passes(2 * tokens * (2 - graft.layers[0] / layer_count), logits=True)
            ),
            setup=lambda: (restore_original(), graft(tracked_model)),
        ),
        Entry(
            "surgery.Memory",
            None,
            write_and_recall,
            passes(2 * (floors.count_tokens(prompts) + len(prompts)) * (layer_count // 4 + 1) / layer_count),
            setup=restore_original,
        ),
        create_entry(
            "surgery parity",
            f"--prefixes {prefix} --bursts {burst} --suffix 8",
            lambda: surgery.check_parity(tracked_model, prefixes=[prefix], bursts=[burst], suffix=8),
            passes(burst * (prefix + 8) + (prefix + burst * 8) + burst * 8),  # cold, warm, and without the prefix
        ),
        create_entry(
            "scanner scan",
            f"--probes {probe_file}",
            lambda: scanner.scan(tracked_model, probe_file),
            sum_floors(floors.estimate_hashing("mlp"), passes(floors.count_tokens(probe.prompt for probe in probes))),
        ),
        create_entry("scanner show", "", lambda: scanner.load(model).select(), setup=ensure_scanned),
        create_entry(
            "scanner diff", "--from 0 --to edited", lambda: scanner.diff(model, 0, "edited"), setup=restore_edited
        ),
        create_entry(
            "scanner trace",
            f"--prompt '{PROMPT}' --subject '{SUBJECT}' --samples {scale}",
            lambda: scanner.trace(tracked_model, PROMPT, SUBJECT, samples=scale),
            # After the clean and corrupted runs, each restored state affects the later tokens in the higher layers.
            passes((1 + scale) * length + scale * math.comb(length, 2) * (layer_count - 1) / 2),
        ),
        create_entry("scanner census", text_options, lambda: scanner.census(tracked_model, windows), instrument_floor),
        create_entry(
            "scanner severance",
            f"{text_options} --module '{pattern}'",
            lambda: scanner.severance(tracked_model, surgery.Metric.loss(windows), pattern),
            # Severing a module changes nothing below its layer, and these are in the top ten.
            sum_floors(floors.estimate_hashing(), passes(tokens * (1 + sum(range(1, 11)) / layer_count), logits=True)),
        ),
        create_entry(
            "scanner turnover", text_options, lambda: scanner.turnover(tracked_model, windows), instrument_floor
        ),
        create_experts_entry(scratch, tracked_model.tokenizer, windows, text_options),
        create_export_entry(repository, scratch, layer_count, restore_edited),
    ]
    names = {f"surgery {name}" for name in surgery_app.commands} | {f"scanner {name}" for name in scanner_app.commands}
    require_every_command(entries, names - MODEL_FREE_COMMANDS)
    return repository, entries
