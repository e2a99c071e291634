"""The time and peak memory of a whole process."""

import subprocess
import sys
from typing import NamedTuple

# A child's peak memory starts at its parent's, so a small intermediate process starts it.
_LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def measure_process(*command):
    """ResourceUsage a command, which must succeed."""
    result = subprocess.run(
        [sys.executable, "-c", _LAUNCHER_SCRIPT, *map(str, command)], capture_output=True, text=True
    )
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    seconds, kibibytes = map(float, result.stdout.split())
    return ResourceUsage(seconds, kibibytes * 1024 / 1e6)
