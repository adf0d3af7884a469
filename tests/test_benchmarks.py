import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_benchmark_runs_on_tiny_inputs():
    """No time is judged here. The training benchmark fails if its sums differ from opacus's."""
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", "--quick"], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for stage in (
        "Audit, whole",
        "Ranking",
        "`refit`",
        "DP training",
        "Embedding",
        "Warm rerun",
        "Ten times",
    ):
        assert stage in done.stdout
