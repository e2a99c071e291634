import threading
import time

import pytest
import torch

from surgery.runtime import threads

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_jobs_run_concurrently_on_a_share_of_the_threads():
    barrier, seen = threading.Barrier(2, timeout=30), {}

    def job(number):
        yield barrier.wait()
        seen[number] = torch.get_num_threads()

    threads.run_in_threads(job, range(4), CPU)
    assert seen == dict.fromkeys(range(4), 1)
    assert torch.get_num_threads() == 2


def test_a_single_job_has_all_the_threads():
    seen = []
    threads.run_in_threads(lambda _: [seen.append(torch.get_num_threads())], [0], CPU)
    assert seen == [2]


def test_a_failure_stops_the_other_worker_and_reaches_the_caller():
    steps = iter(range(3000))

    def job(number):
        yield 1 / number
        for _ in steps:
            yield time.sleep(0.01)

    with pytest.raises(ZeroDivisionError):
        threads.run_in_threads(job, [1, 0], CPU)
    assert list(steps)
    assert torch.get_num_threads() == 2
