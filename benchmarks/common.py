"""What the benchmarks share: a row of results, and two ways to time."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

# A child starts with its parent's peak memory, so a small process in between does the measuring.
_MEASURE = """
import resource, subprocess, sys, time
start = time.perf_counter()
code = subprocess.call([sys.executable, *sys.argv[1:]], stdout=sys.stderr)
print(code, time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@dataclass(frozen=True)
class Row:
    stage: str
    work: str
    ours: str
    alternative: str
    target: str
    met: bool | None
    """None for a figure that has no target."""


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The shortest wall time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


@dataclass(frozen=True)
class Finished:
    seconds: float
    gigabytes: float
    """Peak resident memory."""


def command(
    *arguments: object, env: Mapping[str, str] | None = None, codes: tuple[int, ...] = (0,)
) -> Finished:
    """Runs `python ARGUMENTS` in a process of its own. Any exit code but `codes` is an error."""
    done = subprocess.run(
        [sys.executable, "-c", _MEASURE, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        check=True,
    )
    code, elapsed, peak = done.stdout.split()
    if int(code) not in codes:
        raise RuntimeError(f"{arguments} exited with {code}:\n{done.stderr[-3000:]}")
    return Finished(float(elapsed), int(peak) * (1 if sys.platform == "darwin" else 1024) / 1e9)
