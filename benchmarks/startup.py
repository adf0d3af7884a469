"""How long the command takes to answer when it has nothing to compute."""

from collections.abc import Iterator

from benchmarks.common import Row, command

CASES = {
    "`--help`": (["--help"], 0),
    "`release --help`": (["release", "--help"], 0),
    "`--version`": (["--version"], 0),
    "a usage error": (["release", "--no-such-option"], 2),
}


def run(quick: bool) -> Iterator[Row]:
    repeats = range(1 if quick else 5)
    bare = min(command("-c", "pass").seconds for _ in repeats)
    for work, (arguments, code) in CASES.items():
        ours = min(command("-m", "vlmharden", *arguments, codes=(code,)).seconds for _ in repeats)
        yield Row("Start-up", work, f"{ours:.2f} s", f"Python alone: {bare:.2f} s", "under 0.5 s", ours < 0.5)
