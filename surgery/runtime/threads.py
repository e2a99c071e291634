"""Run independent jobs concurrently, each on a share of torch's threads."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch

# More than this many would mostly wait for the GIL.
MAX_WORKERS = 2


def run_in_threads[T](function: Callable[[T], Iterable[object]], jobs: Sequence[T], device: torch.device) -> None:
    """Run jobs whose operations are too small to keep all the threads busy.

    `function` yields after each step, where it is cancelled if another job fails or the user interrupts.
    """
    thread_count, stopped = torch.get_num_threads(), threading.Event()

    def run_job(job: T) -> None:
        for _ in function(job):
            if stopped.is_set():
                return

    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()  # Ranks need one order.
    if device.type != "cpu" or is_distributed or (worker_count := min(MAX_WORKERS, thread_count, len(jobs))) <= 1:
        for job in jobs:
            run_job(job)
        return
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(thread_count // worker_count,))
    try:
        for future in as_completed([pool.submit(run_job, job) for job in jobs]):
            future.result()
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
        # The workers' setting is also the one that any new thread would start with.
        torch.set_num_threads(thread_count)
