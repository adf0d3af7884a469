"""Turns files and texts into batches that a backbone can take."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import torch

from vlmharden.checkpoint.towers import ImageTower, TextTower
from vlmharden.cohort.records import Indices
from vlmharden.features.cache import Keys, key_of
from vlmharden.features.image_files import ImageFiles

_TOKENIZED_AT_ONCE = 2048


class Prepared(NamedTuple):
    key: bytes
    seen_as: bytes
    loss: float
    input: Any


class Pace(NamedTuple):
    batch_size: int
    threads: int
    ahead: int
    """How many batches of images are decoded while the backbone works on an earlier one."""

    @classmethod
    def of(cls, device: torch.device) -> "Pace":
        if device.type == "cpu":  # Decoding would take a core from a matrix product, and stall all of them.
            return cls(max(16, torch.get_num_threads()), torch.get_num_threads(), 0)
        cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        return cls(128, min(max(cores, 1), 32), 2)


def image_batches(
    tower: ImageTower, files: ImageFiles, positions: Indices, pace: Pace, skipped: Callable[[int], None]
) -> Iterator[list[Prepared]]:
    """Images that the cohort skips are left out, and counted to `skipped`."""

    def prepare(position: int) -> Prepared | None:
        if (decoded := files.decode(position)) is None:
            return None
        return Prepared(files.keys[position], files.keys[position], decoded[1], tower.prepare(decoded[0]))

    def collect(results: Iterable[Prepared | None]) -> Iterator[list[Prepared]]:
        results = list(results)
        batch = [each for each in results if each is not None]
        skipped(len(results) - len(batch))
        if batch:
            yield batch

    pool = ThreadPoolExecutor(pace.threads)
    under_way: deque[Iterator[Prepared | None]] = deque()
    try:
        for chunk in chunks(positions, pace.batch_size):
            under_way.append(pool.map(prepare, chunk))
            if len(under_way) > pace.ahead:
                yield from collect(under_way.popleft())
        for results in under_way:
            yield from collect(results)
    finally:
        pool.shutdown(cancel_futures=True)


def tokenized(tower: TextTower, texts: Sequence[str], keys: Keys, positions: Indices) -> list[Prepared]:
    """The ids are kept as arrays, which take a tenth of the memory of lists."""
    return [
        Prepared(keys[position], key_of(np.array(ids, "<i8").tobytes()), truncated, np.array(ids, np.int32))
        for chunk in chunks(positions, _TOKENIZED_AT_ONCE)
        for position, (ids, truncated) in zip(chunk, tower.tokenize([texts[p] for p in chunk]), strict=True)
    ]


def text_batches(texts: Sequence[Prepared], pace: Pace) -> Iterator[list[Prepared]]:
    """Like lengths share a batch, which spares padding. The longest, and hardest to fit, come first."""
    for batch in chunks(sorted(texts, key=lambda text: -len(text.input)), 2 * pace.batch_size):
        yield [text._replace(input=text.input.tolist()) for text in batch]


def chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]
