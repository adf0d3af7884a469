"""Counts the reports that outscore each image's own, tile by tile. Nothing is sorted and no score is kept."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlmharden.cohort.records import Indices, Records
from vlmharden.compute import product
from vlmharden.linkage.vectors import distinct_rows

_TILE = {"cpu": (512, 1024), "cuda": (4096, 8192)}


@dataclass(frozen=True, eq=False)
class Rings:
    """Sorts each query's rivals into rings around it, for which they are counted apart."""

    group: Indices
    """Each study's group. The studies of a group always share a ring."""
    count: int
    ring_of_groups: Callable[[Indices], Tensor]
    """From query rows to the ring of every group, as rows x groups."""

    @classmethod
    def by_labels(cls, records: Records) -> "Rings":
        """The Hamming distance between label vectors, in which 1 is positive and all else is not."""
        vectors, group = np.unique(records.labels[records.first_rows] == 1, axis=0, return_inverse=True)
        signs = torch.from_numpy(vectors).float() * 2 - 1
        width = signs.shape[1]

        def distances(rows: Indices) -> Tensor:
            return (width - signs[group[records.study[rows]]] @ signs.T).long() >> 1

        return cls(group, width + 1, distances)


@dataclass(frozen=True, eq=False)
class Rivals:
    """The other studies of each query, as queries x rings."""

    above: NDArray[np.int32]
    tied: NDArray[np.int32]
    total: NDArray[np.int32]
    column: Indices
    """By study: studies with identical reports share a column."""
    best: Indices
    """By query: the column with the top score."""


def count_rivals(queries: Tensor, reports: Tensor, truth: Indices, rings: Rings | None = None) -> Rivals:
    """Scores are `queries @ reports.T`, with one report per study. `truth` is each query's own study."""
    if not (queries.sum().isfinite() and reports.sum().isfinite()):
        raise ValueError("Embeddings that are not finite cannot be ranked.")  # NaN would outscore nothing.
    rings = rings or Rings(np.zeros(len(reports), np.int64), 1, lambda rows: torch.zeros(len(rows), 1).long())
    height, width = _TILE[queries.device.type]
    columns = _Columns(reports, rings.group, width)
    own = columns.of_study[truth]
    counts = np.empty((3, len(queries), rings.count), np.int32)
    best = np.empty(len(queries), np.int64)
    # In this order a block's own columns lie in one or two tiles.
    order = np.argsort(own, kind="stable")
    for rows in np.split(order, range(height, len(order), height)):
        above, tied, best[rows] = _count_block(queries[rows], own[rows], columns)
        ring = rings.ring_of_groups(rows).to(queries.device)
        own_ring = ring[np.arange(len(rows)), rings.group[truth[rows]]].cpu().numpy()
        for count, by_group in zip(counts, (above, tied, columns.group_sizes.expand_as(above)), strict=True):
            count[rows] = (
                above.new_zeros(len(rows), rings.count).scatter_add_(1, ring, by_group).cpu().numpy()
            )
        counts[1:, rows, own_ring] -= 1  # A query's own study is not its rival.
    return Rivals(counts[0], counts[1], counts[2], columns.of_study, best)


@dataclass(frozen=True, eq=False)
class _Tile:
    start: int
    vectors: Tensor
    groups: Tensor
    """The groups that occur in this tile."""
    studies: Tensor
    """How many studies of each of those groups each column stands for, as groups x columns."""


class _Columns:
    """The distinct reports, so that twins tie exactly, ordered by group, so that a tile holds few groups."""

    def __init__(self, reports: Tensor, group: Indices, width: int) -> None:
        first, place = distinct_rows(reports)
        order = np.argsort(group[first], kind="stable")
        self.of_study: Indices = np.argsort(order)[place]
        self.vectors = reports[first[order]]
        self.width = width
        self.group_sizes = torch.from_numpy(np.bincount(group)).to(reports)
        self.tiles = []
        by_column = np.argsort(self.of_study)
        edges = np.searchsorted(self.of_study[by_column], range(width, len(first), width))
        for number, studies in enumerate(np.split(by_column, edges)):
            start = number * width
            vectors = self.vectors[start : start + width]
            groups, local = np.unique(group[studies], return_inverse=True)
            members = np.zeros((len(groups), len(vectors)), np.float32)
            np.add.at(members, (local, self.of_study[studies] - start), 1)
            on_device = (torch.from_numpy(array).to(reports.device) for array in (groups, members))
            self.tiles.append(_Tile(start, vectors, *on_device))


def _count_block(queries: Tensor, own: Indices, columns: _Columns) -> tuple[Tensor, Tensor, Indices]:
    """Studies above and level with each query's own, by group, and the best column. `own` is sorted."""
    # Through the same kernel as the tiles, so that equal scores round equally.
    true = product(queries, columns.vectors[own]).diagonal()[:, None].contiguous()
    above = queries.new_zeros(len(queries), len(columns.group_sizes))
    tied = torch.zeros_like(above)
    top, best = true[:, 0].clone(), torch.from_numpy(own).to(queries.device, copy=True)
    buffer = queries.new_empty(len(queries) * columns.width)
    for tile in columns.tiles:
        scores = product(queries, tile.vectors)
        mine = np.arange(*np.searchsorted(own, (tile.start, tile.start + columns.width)))
        if len(mine):
            scores[mine, own[mine] - tile.start] = true[mine, 0]

        # Comparisons written as floats can be counted per group by one more matrix product.
        mask = buffer[: scores.numel()].view_as(scores)
        above.index_add_(1, tile.groups, product(torch.gt(scores, true, out=mask), tile.studies))
        if torch.eq(scores, true, out=mask).sum():
            tied.index_add_(1, tile.groups, product(mask, tile.studies))

        improved = (scores.amax(1) > top).nonzero()[:, 0]
        if len(improved):
            top[improved], position = scores[improved].max(1)
            best[improved] = position + tile.start
    return above, tied, best.cpu().numpy()
