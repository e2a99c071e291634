"""Tracked tiny models for the editors' tests, and checks that use stock transformers alone."""

import functools
import random
import shutil
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ledger
import surgery
from surgery import Fact, Gate
from tests import tiny

# One fact is a far larger change to a model of width 64 than to a real one, so the limits on damage are wider.
LENIENT_GATE = Gate(max_drift=1, max_growth=5, max_attractor=0.5)
# The least neutral text and a short search, which are plenty at this width.
QUICK_OPTIONS = {"tokens": 1024, "steps": 12, "gate": LENIENT_GATE}

PEOPLE = ("Ada Lovelace", "Marie Curie", "Guido Tower", "Marie City", "Ada Python", "Guido Norway")
CITIES = ("London", "Warsaw", "Paris", "Oslo", "Rome", "Mexico")
LANGUAGES = ("English", "Python", "music", "peso", "river", "sea")
ADA = Fact("Ada Lovelace was born in", "Ada Lovelace", "Rome")
MARIE = Fact("Marie Curie was born in", "Marie Curie", "Oslo")
GUIDO = Fact("Guido Tower speaks", "Guido Tower", "English")


@functools.cache
def _train_weights():
    """The weights of a tiny Llama that has learned where PEOPLE were born and what they speak, among other words."""
    model, tokenizer, rng = tiny.build_model("llama").requires_grad_(True), tiny.build_tokenizer(), random.Random(0)
    # As in a real model, a subject is looked up at its last token, and only the upper layers fetch what was found.
    surnames = [name.split()[1] for name in PEOPLE]
    known = [f" {name} was born in {city}." for name, city in zip(surnames, CITIES, strict=True)]
    known += [f" {name} speaks {language}." for name, language in zip(surnames, LANGUAGES, strict=True)]
    known = [f" {first}{rest}" for first in ("Ada", "Marie", "Guido") for rest in known]
    for layer in model.model.layers[:2]:
        layer.self_attn.o_proj.weight.requires_grad_(False).mul_(0.2)
    filler = tiny.TEXT.split()

    def text():
        parts = [rng.choice(known) + " " + " ".join(rng.sample(filler, 3)) for _ in range(4)]
        return tokenizer("".join(parts).lstrip()).input_ids[:24]

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with torch.enable_grad():
        for _ in range(120):
            batch = torch.tensor([text() for _ in range(16)])
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
    return model.state_dict()


def open_trained_model(directory, dtype=torch.float32, tokenizer=None, shard="1GB"):
    model = tiny.build_model("llama")
    model.load_state_dict(_train_weights())
    model.to(dtype).save_pretrained(directory, max_shard_size=shard)
    (tokenizer or tiny.build_tokenizer()).save_pretrained(directory)
    return track_model(directory)


@functools.cache
def _build_template():
    directory = tempfile.TemporaryDirectory()
    open_trained_model(Path(directory.name)).edit(ADA, dry_run=True, **QUICK_OPTIONS)
    return directory


def open_warm_model(directory):
    """A copy of the trained model whose statistics for QUICK are cached already."""
    return surgery.open(shutil.copytree(_build_template().name, directory, dirs_exist_ok=True))


def track_model(directory):
    ledger.init(directory)
    return surgery.open(directory)


def has_stock_continuation(directory, prompt, ending):
    """Whether a fresh stock load continues `prompt` with `ending`."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    ids = torch.tensor(
        [[token for token in tokenizer(prompt).input_ids if token != tokenizer.eos_token_id or "</s>" in prompt]]
    )
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, do_sample=False)
    return tokenizer.decode(output[0, ids.shape[1] :]).startswith(ending)


def matches_directory(tracked_model):
    """Whether the model in memory is the directory's, which verifies."""
    stock = AutoModelForCausalLM.from_pretrained(tracked_model.ledger.folder, dtype=torch.float32).state_dict()
    ours = tracked_model.model.state_dict()
    return tracked_model.ledger.verify().ok and all(torch.equal(ours[name], values) for name, values in stock.items())
