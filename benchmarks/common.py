"""What the benchmarks share: a row of results, and two ways to time."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass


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
    with tempfile.TemporaryFile("w+") as output:
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=output,
            stderr=output,
            env={**os.environ, **(env or {})},
        )
        _, status, usage = os.wait4(process.pid, 0)
        elapsed = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in codes:
            output.seek(0)
            raise RuntimeError(f"{arguments} exited with {process.returncode}:\n{output.read()[-3000:]}")
    return Finished(elapsed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
