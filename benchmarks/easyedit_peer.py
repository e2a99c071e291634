"""Time EasyEdit's own ROME or MEMIT, from a checkout that you supply, on the same model and facts as ours.

    python -m benchmarks.easyedit_peer EASYEDIT_DIR MODEL_DIR FACTS --method memit --corpus TEXT --first 3

It runs in float32 with the settings that EasyEdit ships for the nearest model, on layers that suit ours. Loading,
second moments and context templates are prepared off the clock, and so is the check that the edit took.
"""

import argparse
import contextlib
import dataclasses
import importlib
import io
import json
import sys
import time
import types
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from surgery.data.fact_files import read_facts

# Model type: EasyEdit's nearest settings file, and MEMIT's layers. ROME takes the middle one.
NEAREST = {"gpt2": ("gpt2-xl", [1, 2, 3]), "llama": ("llama3.2-3b", [3, 4, 5])}
MEMIT_STRENGTH = 400  # its shipped 15,000 to 20,000 suit far larger models
OPENINGS = ["The", "Therefore", "Because", "I", "You"]
WINDOW = 128


@dataclasses.dataclass(frozen=True)
class PeerRun:
    seconds: list[float]  # ROME: one for each fact. MEMIT: one for the batch
    took: list[bool]  # for each fact, whether greedy decoding gave the target after the edit

    @property
    def seconds_per_fact(self):
        return sum(self.seconds) / len(self.took)


def time_easyedit(checkout, folder, facts, method, *, corpus=None, tokens=40_000, layers=None):
    """Edit a private copy of the model in memory. ROME starts each fact from the base; MEMIT takes them as one batch.

    `corpus` is a text file for MEMIT's second moments. EasyEdit ships ROME with them switched off.
    """
    peer = _import(Path(checkout), method)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    name, band = NEAREST[model.config.model_type]
    shipped = getattr(peer, f"{method.upper()}HyperParams").from_hparams(f"{checkout}/hparams/{method.upper()}/{name}")
    settings = dataclasses.replace(
        shipped,
        device="cpu",
        layers=list(layers or (band if method == "memit" else band[1:2])),
        v_loss_layer=model.config.num_hidden_layers - 1,
    )
    if method == "rome":
        peer.CONTEXT_TEMPLATES_CACHE = ["{}", *_contexts(model, tokenizer, settings.context_template_length_params)]
    else:
        settings.mom2_update_weight = MEMIT_STRENGTH
        peer.CONTEXT_TEMPLATES_CACHE = [["{}"], _contexts(model, tokenizer, [(10, 5)])]
        modules = [settings.rewrite_module_tmp.format(layer) for layer in settings.layers]
        for module, moment in _second_moments(model, tokenizer, modules, Path(corpus), tokens).items():
            peer.COV_CACHE[model.config._name_or_path.replace("/", "_"), module] = moment

    apply, seconds, took = getattr(peer, f"apply_{method}_to_model"), [], []
    for batch in [facts] if method == "memit" else [[fact] for fact in facts]:
        requests = [
            {"prompt": f.phrases[0].with_subject("{}").text, "subject": f.subject, "target_new": f.target}
            for f in batch
        ]
        with contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            _, originals = apply(model, tokenizer, requests, settings, return_orig_weights=True)
            seconds.append(time.perf_counter() - start)
        took += [_answers(model, tokenizer, fact) for fact in batch]
        for weight, original in originals.items():
            model.get_parameter(weight).data.copy_(original)
    if not any(took):
        raise RuntimeError("EasyEdit installed none of the facts, so its time is no baseline")
    return PeerRun(seconds, took)


def _import(checkout, method):
    """The one editor's modules, without the package initialisers, which import every other editor's dependencies."""
    if not (checkout / "easyeditor").is_dir():
        raise FileNotFoundError(f"{checkout} isn't a checkout of EasyEdit")
    for package in ("easyeditor", "easyeditor.models"):
        sys.modules[package] = types.ModuleType(package)
        sys.modules[package].__path__ = [str(checkout.joinpath(*package.split(".")))]
    # This module only downloads Wikipedia to measure second moments, and we fill that cache ourselves.
    statistics = sys.modules["easyeditor.models.rome.layer_stats"] = types.ModuleType("layer_stats")
    statistics.layer_stats = None
    return importlib.import_module(f"easyeditor.models.{method}.{method}_main")


def _contexts(model, tokenizer, lengths_and_counts):
    """As many templates as EasyEdit samples, as long, but from stock `generate`: its own sampler garbles them."""
    torch.manual_seed(0)
    texts = []
    for length, count in lengths_and_counts:
        for opening in OPENINGS * (count // len(OPENINGS)):
            inputs = tokenizer(opening, return_tensors="pt")
            ids = model.generate(
                **inputs, do_sample=True, top_k=5, max_length=length, pad_token_id=tokenizer.eos_token_id
            )
            texts.append(tokenizer.decode(ids[0], skip_special_tokens=True))
    return [text.replace("{", "").replace("}", "") + ". {}" for text in texts]


@torch.no_grad()
def _second_moments(model, tokenizer, modules, corpus, tokens):
    ids = tokenizer(corpus.read_text(encoding="utf-8"), verbose=False).input_ids[:tokens]
    windows = torch.tensor(ids[: len(ids) // WINDOW * WINDOW]).view(-1, WINDOW)
    sums = dict.fromkeys(modules, 0)

    def gather(name, keys):
        sums[name] += keys.T @ keys
        if name == modules[-1]:
            raise StopIteration

    with contextlib.ExitStack() as hooks:
        for name in modules:
            module = model.get_submodule(name)
            hooks.enter_context(
                module.register_forward_pre_hook(lambda _, x, name=name: gather(name, x[0].flatten(0, -2)))
            )
        for batch in windows.split(16):
            with contextlib.suppress(StopIteration):
                model(batch, use_cache=False)
    return {name: total / windows.numel() for name, total in sums.items()}


@torch.no_grad()
def _answers(model, tokenizer, fact):
    prompt = tokenizer(fact.prompt).input_ids
    target = tokenizer(" " + fact.target, add_special_tokens=False).input_ids
    return model(torch.tensor([prompt + target])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == target


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout")
    parser.add_argument("folder")
    parser.add_argument("facts")
    parser.add_argument("--method", choices=["rome", "memit"], default="rome")
    parser.add_argument("--corpus", help="neutral text, which MEMIT needs")
    parser.add_argument("--tokens", type=int, default=40_000)
    parser.add_argument("--first", type=int, default=1)
    args = parser.parse_args()
    if args.method == "memit" and not args.corpus:
        parser.error("MEMIT needs --corpus")
    facts = read_facts(args.facts)[: args.first]
    run = time_easyedit(args.checkout, args.folder, facts, args.method, corpus=args.corpus, tokens=args.tokens)
    print(json.dumps(dataclasses.asdict(run) | {"seconds_per_fact": run.seconds_per_fact}))


if __name__ == "__main__":
    main()
