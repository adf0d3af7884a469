"""Ten times the paper's test set."""

from collections.abc import Iterator

from benchmarks.audit import audit_command
from benchmarks.common import Row
from benchmarks.pairs import PAPERS_TEST_PAIRS, synthetic_pairs


def run(quick: bool) -> Iterator[Row]:
    size = 100 if quick else PAPERS_TEST_PAIRS
    small = audit_command(synthetic_pairs(size, 128))
    arrays = synthetic_pairs(10 * size, 128)
    large = audit_command(arrays)
    beyond = large.gigabytes - (arrays["image"].nbytes + arrays["text"].nbytes) / 1e9
    yield Row(
        "Ten times the size",
        f"`audit`, {10 * size:,} pairs x 128",
        f"{large.seconds:.0f} s, {beyond:.1f} GB beyond the features",
        f"a tenth of the pairs: {small.seconds:.1f} s",
        "100 times the time, under 4 GB",
        large.seconds <= 100 * small.seconds and beyond < 4,
    )
