"""Does a donor's feed-forward network help a frozen host more than noise of the same norm does?

    python examples/ffn_graft.py --out DIR [--train FILE --held-out FILE]

Three trials, each with the real graft, noise, and no graft:

    positive-control  the host loses five of its own networks and has them grafted back, which validates a null result
    repair            the donor's networks replace them, through linear maps fitted on paired activations
    donor             the donor's networks are grafted beside those of the intact host
"""

import argparse
import json
import math
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import ledger
import surgery


def read_texts(options: argparse.Namespace) -> tuple[str, str]:
    """Text to train on and text to hold out: by default, parts of the language reference that ships with Python."""
    if options.train and options.held_out:
        return options.train.read_text("utf-8-sig"), options.held_out.read_text("utf-8-sig")
    if options.train:
        text = options.train.read_text("utf-8-sig")
    else:
        paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
        text = "\n\n".join(dict.fromkeys(part for part in paragraphs if len(part) > 200))
    split_index = len(text) * 3 // 4
    return text[:split_index], text[split_index:]


def run_trial(
    name: str, tracked_model: surgery.TrackedModel, graft: surgery.Graft, options: argparse.Namespace
) -> dict:
    train, held_out = read_texts(options)
    training = surgery.Training(surgery.windows(tracked_model.tokenizer, train, options.length), options.steps)
    windows = surgery.windows(tracked_model.tokenizer, held_out, options.length, options.windows)
    result = surgery.graft_trial(name, graft, training, windows).run(tracked_model, options.out / name)
    perplexity = {arm: math.exp(result.figures[f"loss[{arm}]"].value) for arm in result.values}
    print(result, end="\n\n")
    print("Held-out perplexity:", ", ".join(f"{arm} {value:.4f}" for arm, value in perplexity.items()), end="\n\n")
    return {"perplexity": perplexity, "passed": result.passed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new directory for the tracked host and the results")
    parser.add_argument("--host", default="openai-community/gpt2", help="a directory or a Hub id")
    parser.add_argument("--donor", default="HuggingFaceTB/SmolLM2-135M", help="a directory or a Hub id")
    parser.add_argument("--layers", type=int, nargs="+", help="the host's; default: the five below its last")
    parser.add_argument("--train", type=Path, help="text for the maps and the routers")
    parser.add_argument("--held-out", type=Path, help="text to measure on; default: the last quarter of --train")
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--length", type=int, default=64, help="tokens in a window")
    parser.add_argument("--windows", type=int, default=128, help="held-out windows")
    parser.add_argument("--no-maps", action="store_true", help="graft a donor of the host's width as it is")
    options = parser.parse_args()
    if options.held_out and not options.train:
        parser.error("--held-out needs --train")
    text = None if options.no_maps else read_texts(options)[0]
    ledger.Donor(options.donor)  # Fail on an unknown donor before creating the output directory.

    ledger.init(options.out / "host", options.host, thin=True)
    tracked_model = surgery.open(options.out / "host")
    layer_count = len(tracked_model.adapter.layers)
    layers = options.layers or range(max(0, layer_count - 6), layer_count - 1)
    graft = surgery.Graft(layers, options.donor, text=text)
    alignment = surgery.alignment(tracked_model, graft)
    print("The donor's basis against the host's:", *alignment.table(), "", sep="\n")

    with tracked_model.ledger.change("remove the feed-forward networks that the control grafts back") as change:
        for layer in layers:
            down = tracked_model.adapter.get_ffn(layer).down
            for name, _ in down.module.named_parameters(down.path):
                stored_name = tracked_model.adapter.get_stored_name(name, tracked_model.ledger.tensors())
                change.write(stored_name, np.zeros_like(change.read(stored_name)))
    results = {
        "positive-control": run_trial("positive-control", tracked_model, surgery.Graft(layers, options.host), options)
    }
    if not results["positive-control"]["passed"]:
        sys.exit("The positive control failed, so at this size a null result would be uninformative.")
    results["repair"] = run_trial("repair", tracked_model, graft, options)
    tracked_model.rollback(0)
    results["donor"] = run_trial("donor", tracked_model, graft, options)
    (options.out / "summary.json").write_text(json.dumps(results | {"alignment": alignment.to_json()}, indent=1) + "\n")


if __name__ == "__main__":
    try:
        main()
    except (ledger.LedgerError, OSError, UnicodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, ledger.Refused) else 2)
