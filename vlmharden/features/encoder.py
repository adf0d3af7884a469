"""Runs a backbone on whatever the cache lacks, alone or as one of a team."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmharden.checkpoint.towers import ImageTower, TextTower, Tower
from vlmharden.cohort.images import RENDERING
from vlmharden.cohort.records import Indices
from vlmharden.errors import InputError
from vlmharden.features.cache import KEY, Entries, Keys, TowerCache, key_of, make_entries
from vlmharden.features.feeding import Pace, Prepared, image_batches, text_batches, tokenized
from vlmharden.features.image_files import ImageFiles
from vlmharden.features.matrix import Matrix
from vlmharden.features.precision import Precision, Runner, TooCoarseError, reduced_dtype
from vlmharden.features.team import Team
from vlmharden.models.layers import POOLING
from vlmharden.progress import Advance, Progress

Output = Literal["vector", "layers"]
"""The backbone's features, or its pooled inner layers. One pass gives both."""

SHARD_ROWS = 2048
SHARD_SECONDS = 30


@dataclass(frozen=True, eq=False)
class Encoded:
    """Backbone features. Inputs that the backbone cannot tell apart share a vector, so they tie exactly."""

    matrix: Matrix
    index: Indices
    """For each input, the one that stands for all that the backbone sees alike."""
    loss: NDArray[np.float32]
    """How much of each input was lost: 1 for a text cut at the token limit, the flat share of an image."""

    def dense(self) -> Tensor:
        """One row per input."""
        return self.matrix.tensor()


class Encoder:
    def __init__(
        self, cache: Path, device: torch.device, progress: Progress, precision: Precision, team: Team
    ) -> None:
        self._root, self._device, self._progress, self._team = cache, device, progress, team
        self._pace = Pace.of(device)
        self._dtype = reduced_dtype(precision, device)
        self._caches: dict[str, TowerCache] = {}
        if precision == "reduced" and self._dtype is None:
            progress.say("This processor has no bfloat16 instructions, so the encoders run in float32")

    def images(
        self, tower: ImageTower, files: ImageFiles, what: str = "images", output: Output = "vector"
    ) -> Encoded:
        return self._encode(tower, files.keys, partial(self.cache_images, tower, files, what), output)

    def texts(
        self, tower: TextTower, texts: Sequence[str], what: str = "reports", output: Output = "vector"
    ) -> Encoded:
        return self._encode(tower, _text_keys(texts), partial(self.cache_texts, tower, texts, what), output)

    def cache_images(self, tower: ImageTower, files: ImageFiles, what: str) -> int:
        """Fills the cache and keeps nothing. Returns how many distinct inputs were added."""

        def embed(cache: TowerCache, missing: Indices) -> None:
            with self._bar(what, len(missing)) as advance:
                self._run(tower, cache, image_batches(tower, files, missing, self._pace, advance), advance)

        lacking = self._fill(tower, files.keys, embed)
        files.share_faults(self._team)
        return lacking - len(np.unique(files.keys[files.skipped]))

    def cache_texts(self, tower: TextTower, texts: Sequence[str], what: str) -> int:
        """As `cache_images`. Of texts with equal tokens, in any run, one goes through the backbone."""
        keys, team = _text_keys(texts), self._team

        def embed(cache: TowerCache, missing: Indices) -> None:
            prepared = tokenized(tower, texts, keys, missing)
            seen_as = np.array([text.seen_as for text in prepared], KEY)
            cached = cache.has(seen_as, by="seen_as")
            everyones = team.gather(seen_as)
            first = np.unique(np.concatenate(everyones), return_index=True)[1]
            new = np.isin(np.arange(len(prepared)) + sum(map(len, everyones[: team.rank])), first) & ~cached
            with self._bar(what, int(new.sum())) as advance:
                batches = text_batches([prepared[i] for i in np.flatnonzero(new)], self._pace)
                self._run(tower, cache, batches, advance)
            for shard in _shards(_copies(cache, [prepared[i] for i in np.flatnonzero(~new)])):
                cache.add(shard)

        return self._fill(tower, keys, embed)

    def folder(self, tower: Tower) -> Path:
        return self._cache(tower).folder

    def _encode(self, tower: Tower, keys: Keys, fill: Callable[[], int], output: Output) -> Encoded:
        # A second filling makes up for shards that another run deleted in between.
        for _ in range(2):
            if encoded := _collect(self._cache(tower), keys, output):
                return encoded
            fill()
        if encoded := _collect(self._cache(tower), keys, output):
            return encoded
        raise InputError(
            f"The feature cache {self._root} keeps losing what is written to it. Check that nothing is "
            "clearing it and that its disk is sound, or choose another place with --cache."
        )

    def _fill(self, tower: Tower, keys: Keys, embed: Callable[[TowerCache, Indices], None]) -> int:
        team, cache = self._team, self._cache(tower)
        team.agree(cache.folder.name, "model and precision")
        team.agree(key_of(keys.tobytes()), "cohort")
        team.check_shared(cache.folder)
        distinct = np.sort(np.unique(keys, return_index=True)[1])
        mine = distinct[team.share(len(distinct))]
        # What is missing is dealt out anew, so that a resumed job keeps every process busy.
        missing = np.concatenate(team.gather(mine[~cache.has(keys[mine])]))
        if len(missing):
            try:
                embed(cache, missing[team.share(len(missing))])
            except TooCoarseError:
                self._progress.say("Reduced precision is too coarse for this encoder, which runs in float32")
                return self._fill(tower, keys, embed)
            team.gather(None)
        return len(missing)

    def _run(
        self, tower: Tower, cache: TowerCache, batches: Iterable[list[Prepared]], advance: Advance
    ) -> None:
        """Raises `TooCoarseError` in every member of the team, or in none."""
        run = Runner(tower, self._device, None if cache.folder.name == _name(tower) else self._dtype)

        def entries() -> Iterator[Entries]:
            for batch in batches:
                if cache.inexact:  # As another process has found.
                    raise TooCoarseError
                keys, seen_as, loss, inputs = zip(*batch, strict=True)
                found = run(list(inputs))
                yield make_entries(np.array(keys, KEY), np.array(seen_as, KEY), np.array(loss, "f4"), *found)
                advance(len(batch))

        coarse = False
        tower.backbone.to(self._device).eval()
        try:
            for shard in _shards(entries()):
                cache.add(shard)
        except TooCoarseError:
            coarse = True
            cache.mark_inexact()
        finally:
            tower.backbone.cpu()
        if any(self._team.gather(coarse)):
            cache.mark_inexact()  # A network disk may be slow to show another host's mark.
            raise TooCoarseError

    def _cache(self, tower: Tower) -> TowerCache:
        """Each precision has a folder of its own."""
        if self._dtype is not None:
            reduced = self._open(f"{_name(tower)}-{str(self._dtype).removeprefix('torch.')}")
            if not reduced.inexact:
                return reduced
        return self._open(_name(tower))

    def _open(self, name: str) -> TowerCache:
        if name not in self._caches:
            self._caches[name] = TowerCache(self._root, name)
        return self._caches[name]

    def _bar(self, what: str, total: int) -> AbstractContextManager[Advance]:
        share = f" (one share of {self._team.size})" if self._team.size > 1 else ""
        return self._progress.bar(f"Embedding {what}{share}", total)


def _name(tower: Tower) -> str:
    side = f"image-{RENDERING}" if isinstance(tower, ImageTower) else "text"
    return f"{side}-{key_of(f'{tower.digest} {POOLING}'.encode()).decode()}"


def _text_keys(texts: Sequence[str]) -> Keys:
    return np.array([key_of(text.encode(errors="surrogatepass")) for text in texts], KEY)


def _collect(cache: TowerCache, keys: Keys, output: Output = "vector") -> Encoded | None:
    """None if the cache lacks any of them. At most one shard is in memory at a time."""
    wanted, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    seen_as, loss = np.zeros(len(wanted), KEY), np.zeros(len(wanted), np.float32)
    matrix = None
    for places, entries in cache.find(wanted):
        matrix = matrix or Matrix(len(keys), entries[output].shape[1], cache.folder)
        matrix.put(first[places], entries[output])
        seen_as[places], loss[places] = entries["seen_as"], entries["loss"]
    if matrix is None or (seen_as == b"").any():
        return None
    _, standing, twin = np.unique(seen_as, return_index=True, return_inverse=True)
    index = first[standing[twin]][inverse]
    matrix.finish(index)
    return Encoded(matrix, index, loss[inverse])


def _copies(cache: TowerCache, texts: Sequence[Prepared]) -> Iterator[Entries]:
    """Entries for texts whose tokens are those of a cached one."""
    twins: dict[bytes, list[Prepared]] = {}
    for text in texts:
        twins.setdefault(text.seen_as, []).append(text)
    for _, entries in cache.find(np.sort(np.array(list(twins), KEY)), by="seen_as"):
        for row, seen_as in enumerate(entries["seen_as"].tolist()):
            for text in twins[seen_as]:
                copy = entries[[row]]
                copy["key"], copy["loss"] = text.key, text.loss
                yield copy


def _shards(batches: Iterable[Entries]) -> Iterator[Entries]:
    pending: list[Entries] = []
    rows, due = 0, time.monotonic() + SHARD_SECONDS
    for batch in batches:
        pending.append(batch)
        if (rows := rows + len(batch)) >= SHARD_ROWS or time.monotonic() > due:
            yield np.concatenate(pending)
            pending, rows, due = [], 0, time.monotonic() + SHARD_SECONDS
    if pending:
        yield np.concatenate(pending)
