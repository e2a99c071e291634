"""Run a command or a function as several gloo ranks that listen on loopback alone."""

import functools
import importlib
import json
import multiprocessing
import os
import socket
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed
import torch.distributed.run

from surgery.editing import planning
from surgery.runtime import distributed, shards

# Ranks are forked from a server that has done the slow imports.
_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = ["scanner.neurons.scan", "surgery.api", "transformers.models.llama.modeling_llama"]
_FORKS.set_forkserver_preload([__name__, *_PRELOADED, "transformers.distributed.tensor_parallel"])


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


class Fault(NamedTuple):
    """`rank` is killed, or raises `MemoryError`, at its first product inside the function named `caller`."""

    rank: int
    caller: str
    is_kill: bool = True


def launch_commands(*commands, fault=None):
    """One rank for each command line."""
    return _launch([functools.partial(_run_command, list(map(str, command)), fault) for command in commands])


def launch_function(function, *arguments, size=2):
    """Each rank's JSON result of `function(group, *arguments)`."""
    outcomes = _launch([functools.partial(_run_function, function, arguments)] * size)
    assert not any(outcome.code for outcome in outcomes), "\n".join(outcome.err for outcome in outcomes)
    return [json.loads(outcome.out) for outcome in outcomes]


def launch_with_torchrun(*command):
    """Two ranks through the real launcher."""
    return _run_processes([(functools.partial(_run_torchrun, command), dict(os.environ))])[0]


def _launch(targets):
    store = _create_store()
    ranks = {"WORLD_SIZE": str(len(targets)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    ranks |= {"TORCHELASTIC_RUN_ID": "test", "TORCHELASTIC_USE_AGENT_STORE": "True"}
    return _run_processes([(target, {**os.environ, **ranks, "RANK": str(rank)}) for rank, target in enumerate(targets)])


def _create_store():
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener.detach()}
    return torch.distributed.TCPStore("127.0.0.1", port, is_master=True, **options)


def _run_processes(jobs):
    with tempfile.TemporaryDirectory() as log_directory:
        stems = [f"{log_directory}/{index}" for index in range(len(jobs))]
        processes = [_FORKS.Process(target=_run_job, args=(*job, stem)) for job, stem in zip(jobs, stems, strict=True)]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(400)
        finally:
            for process in processes:
                if process.is_alive():
                    process.terminate()
        return [
            Outcome(process.exitcode, *(Path(f"{stem}.{fd}").read_text() for fd in (1, 2)))
            for process, stem in zip(processes, stems, strict=True)
        ]


def _run_job(target, environment, stem):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    for fd in (1, 2):
        os.dup2(os.open(f"{stem}.{fd}", os.O_WRONLY | os.O_CREAT), fd)
    torch.set_num_threads(1)
    target()


def _run_torchrun(command):
    store = _create_store()  # torchrun shares one that is already listening in its process.
    launch_options = ["--master-addr", "127.0.0.1", "--master-port", str(store.port), "--nproc-per-node", "2"]
    torch.distributed.run.main([*launch_options, "-m", *map(str, command)])


def _run_function(function, arguments):
    group = distributed.ProcessGroup.join()
    print(json.dumps(function(group, *arguments)), flush=True)
    group.leave(0, "")


def _run_command(command, fault):
    planning.REPAIR_ROUNDS, multiply = 1, shards.multiply_shards

    def fail_or_multiply(*args):
        if any(frame.f_code.co_name == fault.caller for frame, _ in traceback.walk_stack(sys._getframe())):
            if fault.is_kill:
                os.kill(os.getpid(), 9)
            raise MemoryError
        return multiply(*args)

    if fault and fault.rank == int(os.environ["RANK"]):
        shards.multiply_shards, distributed.FAILURE_TIMEOUT = fail_or_multiply, timedelta(seconds=0.2)
    sys.argv = command
    importlib.import_module(f"{command[0]}.cli").main()
