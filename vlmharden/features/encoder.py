"""Runs a backbone on whatever the cache lacks."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmharden.checkpoint.towers import ImageTower, TextTower, Tower
from vlmharden.cohort.images import RENDERING
from vlmharden.cohort.records import Indices
from vlmharden.compute import FastLinearLayers
from vlmharden.features.cache import KEY, Entries, Keys, TowerCache, key_of, make_entries
from vlmharden.features.image_files import ImageFiles
from vlmharden.progress import Progress

SHARD_ROWS = 2048
SHARD_SECONDS = 30


@dataclass(frozen=True, eq=False)
class Encoded:
    """Backbone features. Inputs that the backbone cannot tell apart share a vector, so they tie exactly."""

    vectors: Tensor
    index: Indices
    """Each input's row in `vectors`."""
    loss: NDArray[np.float32]
    """How much of each input was lost: 1 for a text cut at the token limit, the flat share of an image."""

    def take(self, rows: Indices) -> "Encoded":
        return Encoded(self.vectors, self.index[rows], self.loss[rows])

    def dense(self) -> Tensor:
        return self.vectors[self.index]


class _Prepared(NamedTuple):
    key: bytes
    seen_as: bytes
    loss: float
    input: Any


_Batches = Callable[[Indices], Iterable[list[_Prepared]]]


class Encoder:
    def __init__(self, cache: Path, device: torch.device, progress: Progress) -> None:
        self._cache = cache
        self._device = device
        self._progress = progress
        self._batch_size = 16 if device.type == "cpu" else 128

    def images(self, tower: ImageTower, files: ImageFiles, what: str = "images") -> Encoded:
        def prepare(position: int) -> _Prepared:
            image, flat_share = files.decode(position)
            return _Prepared(keys[position], keys[position], flat_share, tower.prepare(image))

        def batches(missing: Indices) -> Iterator[list[_Prepared]]:
            # The next batch is decoded while the backbone works on this one.
            ahead = None
            for chunk in _chunks(missing, self._batch_size):
                current, ahead = ahead, pool.map(prepare, chunk)
                if current:
                    yield list(current)
            yield list(ahead or ())

        keys = files.keys
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return self._encode(tower, f"image-{RENDERING}", keys, batches, what)

    def texts(self, tower: TextTower, texts: Sequence[str], what: str = "reports") -> Encoded:
        def batches(missing: Indices) -> Iterator[list[_Prepared]]:
            for chunk in _chunks(missing, SHARD_ROWS):
                prepared = [
                    _Prepared(keys[position], key_of(np.array(ids, "<i8").tobytes()), truncated, ids)
                    for position, (ids, truncated) in zip(
                        chunk, tower.tokenize([texts[position] for position in chunk]), strict=True
                    )
                ]
                # Texts of like length share a batch, which spares padding.
                yield from _chunks(sorted(prepared, key=lambda p: len(p.input)), 2 * self._batch_size)

        keys = np.array([key_of(text.encode(errors="surrogatepass")) for text in texts], KEY)
        return self._encode(tower, "text", keys, batches, what)

    def _encode(self, tower: Tower, side: str, keys: Keys, batches: _Batches, what: str) -> Encoded:
        wanted, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        cache = TowerCache(self._cache, f"{side}-{tower.digest[:32]}")
        found = _Found(wanted)
        for entries in cache.find(wanted):
            found.add(entries)
        missing = np.sort(first[~found.present])
        if len(missing):
            with self._progress.bar(f"Embedding {what}", len(missing)) as advance:
                for shard in _shards(self._run(tower, batches(missing), advance)):
                    cache.add(shard)
                    found.add(shard)
        return found.encoded().take(inverse)

    def _run(
        self, tower: Tower, batches: Iterable[list[_Prepared]], advance: Callable[[int], None]
    ) -> Iterator[Entries]:
        tower.backbone.to(self._device).eval()
        for batch in batches:
            keys, seen_as, loss, inputs = zip(*batch, strict=True)
            with torch.inference_mode(), FastLinearLayers():
                vectors = tower.backbone(list(inputs)).float().cpu().numpy()
            yield make_entries(np.array(keys, KEY), np.array(seen_as, KEY), np.array(loss, "f4"), vectors)
            advance(len(batch))
        tower.backbone.cpu()


class _Found:
    """Collects entries into one matrix, in the order of the sorted keys."""

    def __init__(self, wanted: Keys) -> None:
        self._wanted = wanted
        self._seen_as = np.empty(len(wanted), KEY)
        self._loss = np.empty(len(wanted), np.float32)
        self._vectors = np.empty((0, 0), np.float32)
        self.present = np.zeros(len(wanted), bool)

    def add(self, entries: Entries) -> None:
        if not self._vectors.size:
            self._vectors = np.empty((len(self._wanted), entries["vector"].shape[1]), np.float32)
        rows = np.searchsorted(self._wanted, entries["key"])
        self._vectors[rows], self._loss[rows] = entries["vector"], entries["loss"]
        self._seen_as[rows] = entries["seen_as"]
        self.present[rows] = True

    def encoded(self) -> Encoded:
        _, first, twin = np.unique(self._seen_as, return_index=True, return_inverse=True)
        return Encoded(torch.from_numpy(self._vectors), first[twin], self._loss)


def _shards(batches: Iterable[Entries]) -> Iterator[Entries]:
    pending: list[Entries] = []
    due = time.monotonic() + SHARD_SECONDS
    for batch in batches:
        pending.append(batch)
        if sum(map(len, pending)) >= SHARD_ROWS or time.monotonic() > due:
            yield np.concatenate(pending)
            pending, due = [], time.monotonic() + SHARD_SECONDS
    if pending:
        yield np.concatenate(pending)


def _chunks(items: Any, size: int) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]
