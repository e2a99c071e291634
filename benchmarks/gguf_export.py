"""Export an edited model into GGUF files, and count the facts that llama.cpp itself gives.

    python benchmarks/gguf_export.py my-model facts.json base-Q8_0.gguf base-Q4_K_M.gguf --llama DIR_OF_PROGRAMS

The tracked directory gains one record for each export. The exit code is 1 if llama.cpp misses a fact of an export.
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

import gguf

import surgery


def generate_reply(program, model, prompt, is_chat):
    mode = ["--jinja", "--conversation", "--single-turn", "-n", "48"] if is_chat else ["--no-conversation", "-n", "12"]
    options = ["--temp", "0", "--threads", "1", "--ctx-size", "256", "--no-warmup", "--no-display-prompt"]
    command = [program, "--model", model, "--prompt", prompt, *mode, *options]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True).stdout


def list_missed_facts(program, model, facts, is_chat):
    """A chat reply must contain the target as whole words, and plain text must start with it."""
    replies = [(fact, generate_reply(program, model, fact.prompt, is_chat).strip()) for fact in facts]
    find = re.search if is_chat else re.match
    return [(fact, reply) for fact, reply in replies if not find(rf"(?<!\w){re.escape(fact.target)}(?!\w)", reply)]


def count_identical_tensors(first, second):
    """By the `gguf` package's reader."""
    pairs = list(zip(gguf.GGUFReader(first).tensors, gguf.GGUFReader(second).tensors, strict=True))
    return sum(a.data.tobytes() == b.data.tobytes() for a, b in pairs), len(pairs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="a tracked chat model with the facts installed")
    parser.add_argument("facts", type=surgery.read_facts)
    parser.add_argument("bases", type=Path, nargs="+", help="GGUF files of the model before the edit")
    parser.add_argument("--llama", type=Path, default=Path(), help="the directory of llama-completion, if not in PATH")
    parser.add_argument("--min-installed", type=float, default=1, help="lower it to examine a file that is refused")
    arguments = parser.parse_args()
    program, facts, has_missed = arguments.llama / "llama-completion", arguments.facts, False
    gate = surgery.Gate(min_installed=arguments.min_installed)
    for base in arguments.bases:
        with tempfile.TemporaryDirectory() as directory:
            output, wall_start, cpu_start = Path(directory, "edited.gguf"), time.perf_counter(), time.process_time()
            try:
                result = surgery.export_gguf(arguments.directory, base, output, gate=gate)
            except surgery.ExportRefused as refusal:
                print(f"\n{base.name}\n{refusal.result}", flush=True)
                continue
            seconds = f"{time.perf_counter() - wall_start:.0f} s, {time.process_time() - cpu_start:.0f} s of CPU"
            print(f"\n{base.name}: {seconds}\n{result}")
            print(f"Bytes: {base.stat().st_size:,} to {output.stat().st_size:,}", flush=True)
            for label, model, is_chat in (("export", output, True), ("export", output, False), ("base", base, True)):
                missed = list_missed_facts(program, model, facts, is_chat)
                form = "chat" if is_chat else "plain text"
                print(f"llama.cpp, {label}, {form}: {len(facts) - len(missed)} of {len(facts)} facts", flush=True)
                for fact, reply in missed if model == output else ():
                    has_missed = True
                    print(f"  missed: {fact.prompt} -> {reply!r}", flush=True)
            print("Identical tensors: {} of {}".format(*count_identical_tensors(base, output)), flush=True)
    raise SystemExit(has_missed)


if __name__ == "__main__":
    main()
