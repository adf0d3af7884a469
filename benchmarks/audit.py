"""The whole `audit --embeddings` command, against full-pool ranks alone by chunked torch."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from benchmarks.common import Finished, Row, command, seconds
from benchmarks.pairs import PAPERS_TEST_PAIRS, synthetic_pairs


def chunked_ranks(image: torch.Tensor, text: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """2,048 queries at a time against every report: compare, sum, and take the top two."""
    image, text = normalize(image), normalize(text)
    found = []
    for start in range(0, len(image), 2048):
        scores = image[start : start + 2048] @ text.T
        found.append(((scores > scores.diagonal(start)[:, None]).sum(1), scores.topk(2).values))
    return found


def audit_command(arrays: dict[str, np.ndarray], repeats: int = 1) -> Finished:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "pairs.npz"), **arrays)
        options = (
            "--embeddings",
            file,
            "--out",
            Path(folder, "out"),
            "--audit",
            "retrieval",
            "--audit",
            "hard-negatives",
        )
        return min(
            (command("-m", "vlmharden", "audit", *options) for _ in range(repeats)), key=lambda r: r.seconds
        )


def run(quick: bool) -> Iterator[Row]:
    size = 500 if quick else PAPERS_TEST_PAIRS
    arrays = synthetic_pairs(size, 128)
    ours = audit_command(arrays, 1 if quick else 2)
    theirs = seconds(lambda: chunked_ranks(*map(torch.from_numpy, (arrays["image"], arrays["text"]))), 2)
    yield Row(
        "Audit, whole command",
        f"{size:,} pairs x 128",
        f"{ours.seconds:.1f} s, {ours.gigabytes:.2f} GB",
        f"chunked torch, ranks alone: {theirs:.1f} s",
        "half the time, under 1.5 GB",
        ours.seconds <= theirs / 2 and ours.gigabytes < 1.5,
    )
