"""The ranks that torchrun starts for one command.

Each rank holds a shard of the weights (`models.sharding`) and runs the same passes, with the same results. This module
only keeps them in step:

- Before the work and before the commit is a barrier, at which a rank that has failed or disagrees stops all of them.
- Only rank 0 writes.
- Only JSON and arrays are sent, never pickles.
"""

import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ledger
from ledger import Json, Refused, UsageError

# One rank may be hours behind another on a large model. A dead one is detected by its closed connection.
_TIMEOUT = timedelta(hours=12)
# How long a rank that has failed waits for the others, which may be waiting for its part of a product.
FAILURE_TIMEOUT = timedelta(seconds=30)
_MESSAGE_SIZE, _MAX_ERROR_LENGTH = 4096, 300


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among `size` ranks. In the default group of one, no method communicates."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "ProcessGroup":
        """Connect to the ranks that torchrun's environment variables describe."""
        import torch.distributed

        torch.distributed.init_process_group("gloo", timeout=_TIMEOUT)
        return cls(torch.distributed.get_rank(), torch.distributed.get_world_size())

    def create_mesh(self, device: Any) -> Any:
        """The `DeviceMesh` to shard weights over. None for one rank, or if `device` is a map of several."""
        import torch

        if self.size == 1:
            return None
        self.require_equal("kind of device", getattr(device, "type", "map"))
        if not isinstance(device, torch.device):
            return None
        from torch.distributed.device_mesh import DeviceMesh

        backend = "gloo"
        if device.type == "cuda":
            torch.cuda.set_device(device)
            location = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES')} {device}"
            if len({message["value"] for message in self._synchronize("step", "mesh", location)}) == self.size:
                backend = "nccl"  # It refuses ranks that share a GPU.
        # In a group of their own, products can't be taken for the messages of a rank that has failed.
        group: Any = torch.distributed.new_group(backend=backend, timeout=_TIMEOUT)
        return DeviceMesh.from_group(group, device.type)

    def leave(self, exit_code: int, error: str) -> int | None:
        """Report this rank's outcome and return the exit code of rank 0, or None if the others can't be reached."""
        import torch.distributed

        outcome, messages = {"exit_code": exit_code, "error": error[:_MAX_ERROR_LENGTH]}, [dict[str, Any]()]
        with suppress(Refused):
            while not all("exit_code" in message for message in messages):
                messages = self._all_gather(outcome, FAILURE_TIMEOUT if exit_code else _TIMEOUT)
            torch.distributed.destroy_process_group()
        agreed_code: int | None = messages[0].get("exit_code")
        return agreed_code

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def require_equal(self, description: str, *values: object) -> None:
        """Raise `Refused` unless `values` have the same `repr` on every rank."""
        if self.size > 1:
            self._synchronize(description, hashlib.sha256(repr(values).encode()).hexdigest())

    def wait_for_all(self, step: str) -> None:
        """Raise `Refused` unless every rank reaches this step."""
        self.require_equal("step", step)

    def recover_ledger(self, repository: "ledger.Ledger") -> None:
        """Recover any interrupted change on rank 0, and then require the same head on every rank."""
        if self.is_root:
            repository.recover()
        if self.size > 1:
            self.wait_for_all("recover")
            self.require_equal("revision", repository.head.digest)

    def get_cached(
        self, repository: "ledger.Ledger", key: str, fingerprint: str, compute: Callable[[], Any]
    ) -> "ledger.Sealed":
        """`Ledger.cached` on rank 0, for every rank. On a cache miss, all of them run `compute` together."""
        if self.size == 1:
            return repository.cached(key, fingerprint, compute)
        self.require_equal("input", key, fingerprint)
        if not self.is_root:
            while not (data := self._broadcast(b"")):  # An empty message announces a cache miss.
                compute()
            return ledger.unseal(data, fingerprint)

        def compute_on_all_ranks() -> Any:
            self._broadcast(b"")
            return compute()

        sealed = repository.cached(key, fingerprint, compute_on_all_ranks)
        self._broadcast(ledger.seal(sealed.arrays, fingerprint, sealed.meta))
        return sealed

    def _broadcast(self, data: bytes) -> bytearray:
        """Rank 0's `data`."""
        import torch.distributed

        size = self._synchronize("step", "broadcast", len(data))[0]["value"]
        buffer = bytearray(data if self.is_root else size)
        if size:
            with translate_connection_errors():
                torch.distributed.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return buffer

    def _synchronize(self, description: str, step: str, value: object = None) -> list[Json]:
        messages = self._all_gather({"step": [description, step], "value": value}, _TIMEOUT)
        for rank, message in enumerate(messages):
            if "exit_code" in message:
                raise (UsageError if message["exit_code"] == 2 else Refused)(f"rank {rank} stopped: {message['error']}")
        for rank, message in enumerate(messages):
            if message["step"] != messages[0]["step"]:
                raise Refused(f"rank {rank} doesn't have the same {description} as rank 0, so nothing was changed")
        return messages

    def _all_gather(self, message: Json, timeout: timedelta) -> list[Json]:
        import torch.distributed

        own = torch.frombuffer(bytearray(json.dumps(message).encode().ljust(_MESSAGE_SIZE)), dtype=torch.uint8)
        buffers = [torch.empty_like(own) for _ in range(self.size)]
        with translate_connection_errors():
            torch.distributed.all_gather(buffers, own, async_op=True).wait(timeout)
        return [json.loads(buffer.numpy().tobytes()) for buffer in buffers]


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise Refused("a rank died or can't be reached, so nothing was changed") from error
