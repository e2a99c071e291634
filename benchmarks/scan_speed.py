"""A whole scan against bare batched forward passes, or a causal trace against the textbook one, in one run.

    python -m benchmarks.scan_speed scan|trace TRACKED_DIR

The model is open on both sides. A scan's time includes its statistics, hashing and record, so it adds a record.
It runs without attribution, since the baseline has no backward pass.
"""

import argparse
import json
import time

import numpy as np
import torch

import scanner
import surgery
from scanner.causal.tracing import draw_noise
from surgery.data.tokenization import TextEncoder
from tests.scanner.causal import reference

BATCH_SIZE = 32


def time_call(function):
    start = time.perf_counter()
    result = function()
    return result, round(time.perf_counter() - start, 2)


@torch.no_grad()
def benchmark_scan(tracked_model):
    adapter, tokenizer = tracked_model.adapter, tracked_model.tokenizer
    # The fastest baseline: sorted by length to minimise padding, and with no output layer.
    rows = sorted((tokenizer(probe.prompt).input_ids for probe in scanner.read_probes()), key=len)
    pad, decoder = torch.nn.utils.rnn.pad_sequence, adapter.model.get_decoder()
    batches = [
        pad([torch.tensor(row) for row in rows[i : i + BATCH_SIZE]], True) for i in range(0, len(rows), BATCH_SIZE)
    ]
    decoder(batches[0][:1], use_cache=False)
    keys = []
    with adapter.layers[-1].ffn.down.module.register_forward_pre_hook(lambda _, x: keys.extend(x[0])):
        _, baseline_seconds = time_call(lambda: [decoder(batch, use_cache=False) for batch in batches])
    catalog, scan_seconds = time_call(lambda: scanner.scan(tracked_model, attribution=False))

    # The last layer depends on all the others, and the two classes have equal sizes.
    expected = torch.stack([row_keys[len(row) - 1] for row_keys, row in zip(keys, rows, strict=True)]).abs().mean(0)
    np.testing.assert_allclose(catalog.means.mean(0)[-len(expected) :], expected, rtol=1e-3, atol=1e-5)
    counts = {"neurons": len(catalog), "prompts": len(rows), "labels": catalog.summarize()["labels"]}
    return counts | {
        "bare_seconds": baseline_seconds,
        "scan_seconds": scan_seconds,
        "ratio": round(scan_seconds / baseline_seconds, 2),
    }


def benchmark_trace(tracked_model):
    prompt, subject, answer = "The Space Needle is in downtown", "The Space Needle", "Seattle"
    result, trace_seconds = time_call(lambda: scanner.trace(tracked_model, prompt, subject, answer))
    encoder = TextEncoder(tracked_model.tokenizer, tracked_model.adapter.context_length)
    question = encoder.encode_question(prompt, answer)
    noise = draw_noise(tracked_model.adapter, len(result.subject), scanner.TraceSettings())
    (*_, expected), reference_seconds = time_call(
        lambda: reference.compute_trace(tracked_model.adapter, *question, result.subject, noise, "residual", 1)
    )
    np.testing.assert_allclose(result.restored, expected, rtol=1e-2)
    return {
        "textbook_seconds": reference_seconds,
        "trace_seconds": trace_seconds,
        "times_faster": round(reference_seconds / trace_seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["scan", "trace"])
    parser.add_argument("directory")
    args = parser.parse_args()
    tracked_model, open_seconds = time_call(lambda: surgery.open(args.directory))
    print(
        json.dumps(
            {"scan": benchmark_scan, "trace": benchmark_trace}[args.benchmark](tracked_model)
            | {"open_seconds": open_seconds}
        )
    )


if __name__ == "__main__":
    main()
