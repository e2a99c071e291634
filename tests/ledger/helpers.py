"""Small checkpoints written with the safetensors library, and helpers that inspect them without the ledger's code."""

import contextlib
import io
import json
import os
import sqlite3
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

import ledger

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


def make_weights(seed=0, names="abcdefgh", shape=(32, 48)):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name in names}


def save_checkpoint(directory, tensors, shards=1, metadata=None):
    directory.mkdir(parents=True, exist_ok=True)
    for old in directory.glob("model*.safetensors*"):
        old.unlink()
    (directory / "config.json").write_text('{"model_type": "test"}')
    if shards == 1:
        save_file(tensors, directory / WEIGHTS_FILE, metadata)
        return directory
    weight_map = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save_file({name: tensors[name] for name in tensors if weight_map[name] == shard}, directory / shard, metadata)
    (directory / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": weight_map}))
    return directory


def load_checkpoint(directory):
    """The tensors, found in the order that transformers looks for them."""
    if (directory / WEIGHTS_FILE).exists():
        return load_file(directory / WEIGHTS_FILE)
    shards = set(json.loads((directory / INDEX_FILE).read_text())["weight_map"].values())
    return {name: values for shard in shards for name, values in load_file(directory / shard).items()}


def are_identical(first, second):
    def serialize(tensors):
        return {name: (values.dtype, values.shape, values.tobytes()) for name, values in tensors.items()}

    return serialize(first) == serialize(second)


def build_raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def flip_bit(path, tensor=None, offset=0):
    """Flip one bit: in a tensor, or else at an offset in the file."""
    data = bytearray(path.read_bytes())
    if tensor:
        length = int.from_bytes(data[:8], "little")
        offset += 8 + length + json.loads(data[8 : 8 + length])[tensor]["data_offsets"][0]
    data[offset] ^= 1
    path.write_bytes(data)


def increment_tensors(repository, *names):
    with repository.change(f"bump {' '.join(names)}") as change:
        for name in names:
            change.write(name, change.read(name) + 1)
    return change.record


def make_low_rank(shape=(32, 48), seed=0, rank=1):
    rng = np.random.default_rng(seed)
    return ledger.LowRank.quantise(*(0.1 * rng.standard_normal((count, rank)) for count in shape))


def execute_sql(directory, statement, *values):
    with contextlib.closing(sqlite3.connect(directory / ".ledger" / "ledger.db")) as connection, connection:
        return connection.execute(statement, values).fetchall()


def get_store_path(directory):
    return directory / ".ledger" / "store" / "data"


def get_finding_codes(directory, **options):
    return [finding.code for finding in ledger.verify(directory, **options).findings]


@contextlib.contextmanager
def switch_user(home):
    """Act as someone with another LEDGER_HOME."""
    with mock.patch.dict(os.environ, LEDGER_HOME=str(home)):
        yield


def run_command(*arguments):
    """Run the `ledger` command in this process."""
    from ledger import cli, console

    out, err, code = io.StringIO(), io.StringIO(), None
    argv = mock.patch.object(sys, "argv", ["ledger", *map(str, arguments)])
    with argv, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            console.run_group(cli.app)
        except SystemExit as exit:
            code = exit.code
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())
