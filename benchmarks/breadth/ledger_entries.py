"""The entries that need no model in memory. Small is a 270 MB checkpoint, and large one of 3.4 GB."""

import hashlib
import itertools
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

import ledger
import surgery
from benchmarks.breadth.entries import MODEL_FREE_COMMANDS, Entry, require_every_command, time_call
from benchmarks.breadth.history_entries import create_history_entries
from benchmarks.ledger_speed import WEIGHTS, commit_edit
from ledger.cli import app as ledger_app

MODELS = {"small": "HuggingFaceTB/SmolLM2-135M", "large": "HuggingFaceTB/SmolLM2-1.7B"}
TENSOR_NAME = "model.layers.2.mlp.down_proj.weight"


def time_hashing(path, size, threads):
    def hash_range(start):
        hasher = hashlib.sha256()
        for offset in range(start, min(start + step, size), 1 << 20):
            hasher.update(os.pread(file.fileno(), 1 << 20, offset))

    step = -(-size // threads)
    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
        return time_call(lambda: list(pool.map(hash_range, range(0, size, step))))


def time_copying(path, size, target):
    command = ["dd", f"if={path}", f"of={target}", "bs=1M", f"count={-(-size // 2**20)}", "conv=fsync", "status=none"]
    elapsed = time_call(lambda: subprocess.run(command, check=True))
    target.unlink()
    return elapsed


def perturb_weights(path):
    """Simulate fine-tuning: change the low bits of nearly every value."""
    with path.open("rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
    values, noise = np.memmap(path, np.uint16, "r+", start), np.random.default_rng(0).integers(0, 8, 1 << 22, np.uint16)
    for offset in range(0, len(values), len(noise)):
        values[offset : offset + len(noise)] ^= noise[: len(values) - offset]
    values.flush()


def create_entries(scratch, size):
    repository, output, patch = ledger.init(scratch / "model", MODELS[size]), scratch / "out", scratch / "patch"
    model, weights, tags = (
        repository.folder,
        repository.folder / WEIGHTS,
        (f"v{number}" for number in itertools.count()),
    )
    file_size, tensor_size, cores = weights.stat().st_size, repository.tensors()[TENSOR_NAME].size, os.cpu_count()
    commit_edit(repository, TENSOR_NAME, 0)
    repository.export(patch)
    (recipe := scratch / "recipe.toml").write_text("steps = []")

    def create_floor(label, hashed, copied=0, threads=cores):
        return (
            label,
            lambda: time_hashing(weights, hashed, threads) + (copied and time_copying(weights, copied, scratch / "x")),
        )

    def remove_output():
        digest = ledger.Donor(output).state.fingerprint()
        shutil.rmtree(output)
        return digest

    def corrupt_weights():
        with weights.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\xff\xff")

    def create_rollback(revision):
        return lambda: repository.rollback(to=revision)

    def create_entry(name, options, api, *args, **kwargs):
        return Entry(name, f"ledger {name.split()[0]} {model} {options}", api, *args, **kwargs)

    def roll_back_and_delete_objects():
        """Delete the stored objects too, so that the next run has to write them again."""
        record = repository.head
        repository.rollback(to=1)
        for change in record.tensors:
            (model / ".ledger/store/data/objects" / change.after.sha256).unlink(missing_ok=True)

    hashing, copying = create_floor("hashing", file_size), create_floor("hashing, copying", file_size, file_size)
    tensor_hashing, tensor_copying = (
        create_floor("hashing the tensor twice", 2 * tensor_size, 0, 1),
        create_floor("hashing the tensor twice, writing it", 2 * tensor_size, tensor_size, 1),
    )
    export_floor = "hashing the tensor twice, which a patch of factors is spared", tensor_hashing[1]
    merging = "hashing three times, copying", lambda: 2 * hashing[1]() + copying[1]()
    floors = SimpleNamespace(hashing=hashing, copying=copying, merging=merging, tensor=tensor_copying)
    # Entries that read the history come before those whose repeats lengthen it.
    entries = [
        Entry(
            "init",
            f"ledger init {output} --from {model}",
            lambda: ledger.init(output, model),
            copying,
            teardown=remove_output,
        ),
        create_entry("verify", "", lambda: repository.verify().require(), hashing),
        create_entry(
            "verify --deep",
            "--deep",
            lambda: repository.verify(deep=True).require(),
            ("hashing twice", lambda: 2 * hashing[1]()),
        ),
        create_entry(
            "report", f"--out {scratch}/report.html", lambda: repository.report(scratch / "report.html"), hashing
        ),
        create_entry("sign", "", repository.sign, create_floor("hashing on one core", file_size, 0, 1)),
        create_entry("log", "", repository.log),
        create_entry("show", "--rev 0", lambda: repository.record(0)),
        create_entry("blame", TENSOR_NAME, lambda: repository.blame(TENSOR_NAME)),
        create_entry("head", "", repository.signed_head),
        create_entry("recover", "", repository.recover),
        create_entry("gc", "", repository.gc),
        Entry("key", "ledger key export", lambda: ledger.Keyring().export()),
        create_entry("diff", "--from 0 --to 1", lambda: repository.diff(0, 1), tensor_hashing),
        create_entry("export", f"--from 0 --to 1 --out {patch}", lambda: repository.export(patch, 0, 1), export_floor),
        *create_history_entries(repository, scratch, TENSOR_NAME, floors, roll_back_and_delete_objects),
        create_entry("rollback", "--to 0", create_rollback(0), tensor_copying, teardown=create_rollback(1)),
        Entry(
            "change",
            None,
            lambda: commit_edit(repository, TENSOR_NAME, 1),
            tensor_copying,
            teardown=roll_back_and_delete_objects,
        ),
        create_entry("tag", "v", lambda: repository.tag(next(tags))),
        create_entry("apply", patch, lambda: ledger.apply(model, patch), hashing, setup=create_rollback(0)),
        create_entry(
            "checkout",
            f"--rev 0 --out {output}",
            lambda: repository.checkout(output, 0),
            copying,
            teardown=remove_output,
        ),
        create_entry("publish", f"--out {output}", lambda: repository.publish(output), copying, teardown=remove_output),
        create_entry(
            "restore",
            "",
            repository.restore,
            copying,
            setup=corrupt_weights,
            teardown=lambda: shutil.rmtree(repository.salvaged(repository.head)),
        ),
        Entry(
            "transplant",
            f"surgery transplant {output} --from {model} --recipe {recipe}",
            lambda: surgery.assemble(output, recipe, source=model),
            copying,
            teardown=remove_output,
        ),
        create_entry(
            "commit of all tensors",
            "-m tuned",
            lambda: repository.commit("tuned"),
            copying,
            setup=lambda: perturb_weights(weights),
            teardown=roll_back_and_delete_objects,
        ),
    ]
    require_every_command(entries, {*(f"ledger {name}" for name in ledger_app.commands), *MODEL_FREE_COMMANDS})
    return repository, entries
