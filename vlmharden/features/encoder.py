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
from vlmharden.cohort.cohort import Cohort
from vlmharden.cohort.images import RENDERING, decode_image
from vlmharden.cohort.records import Indices
from vlmharden.compute import FastLinearLayers
from vlmharden.errors import InputError
from vlmharden.features.cache import KEY, Entries, Keys, TowerCache, key_of, make_entries
from vlmharden.progress import Progress

SHARD_ROWS = 2048
SHARD_SECONDS = 30
FLAT_SHARE = 0.99
"""An image with this share of its pixels within four grey levels shows nothing."""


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
        self.backbone_inputs = 0
        """How many inputs missed the cache so far."""

    def images(self, tower: ImageTower, cohort: Cohort, rows: Indices) -> Encoded:
        def read(position: int) -> bytes:
            try:
                return cohort.images[rows[position]].read_bytes()
            except OSError as error:
                raise unusable(position, f"The file cannot be read ({error.strerror}).") from error

        def prepare(position: int) -> _Prepared:
            content = read(position)
            if (key := key_of(content)) != keys[position]:
                raise unusable(position, "The file changed during the run. Run again.")
            try:
                image = decode_image(content)
            except InputError as error:
                raise unusable(position, str(error)) from error
            if (flat := _flat_share(image.histogram())) >= FLAT_SHARE:
                raise unusable(position, "It is flat, of one shade. Export it again or remove the row.")
            return _Prepared(key, key, flat, tower.prepare(image))

        def unusable(position: int, cause: str) -> InputError:
            return InputError(f"The image in row {cohort.row_numbers[rows[position]]} is unusable. {cause}")

        def batches(missing: Indices) -> Iterator[list[_Prepared]]:
            # The next batch is decoded while the backbone works on this one.
            ahead = None
            for chunk in _chunks(missing, self._batch_size):
                current, ahead = ahead, pool.map(prepare, chunk)
                if current:
                    yield list(current)
            yield list(ahead or ())

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            hashed = pool.map(lambda chunk: [key_of(read(i)) for i in chunk], _chunks(range(len(rows)), 64))
            keys = np.array([key for chunk in hashed for key in chunk], KEY)
            return self._encode(tower, f"image-{RENDERING}", keys, batches, "Embedding images")

    def texts(
        self, tower: TextTower, texts: Sequence[str], description: str = "Embedding reports"
    ) -> Encoded:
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
        return self._encode(tower, "text", keys, batches, description)

    def _encode(self, tower: Tower, side: str, keys: Keys, batches: _Batches, description: str) -> Encoded:
        wanted, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        cache = TowerCache(self._cache, f"{side}-{tower.digest[:32]}")
        found = _Found(wanted)
        for entries in cache.find(wanted):
            found.add(entries)
        missing = np.sort(first[~found.present])
        if len(missing):
            with self._progress.bar(description, len(missing)) as advance:
                for shard in _shards(self._run(tower, batches(missing), advance)):
                    cache.add(shard)
                    found.add(shard)
            self.backbone_inputs += len(missing)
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


def _flat_share(histogram: list[int]) -> float:
    """The share of pixels in the fullest run of four levels, in the channel that shows the most."""
    channels = np.reshape(histogram, (-1, 256))
    runs = np.lib.stride_tricks.sliding_window_view(channels, 4, axis=1).sum(axis=2)
    return float(runs.max(axis=1).min() / channels[0].sum())
