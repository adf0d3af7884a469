"""A way of scoring images against reports, and the corrections for reports that attract every image."""

from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from vlmharden import nearest, product

_NEIGHBOURS = 10
_SCORES_AT_ONCE = 2**21
_SCORES_IN_ALL = 2 * 10**9
"""Sinkhorn makes as many passes as this many scores allow, from 1 to 30."""


@dataclass(frozen=True, eq=False)
class Space:
    """Scores are `queries @ reports[column].T`, with a query per image and a column per study."""

    queries: Tensor
    reports: Tensor
    """Distinct, so that twins stay exact twins through any arithmetic."""
    column: Tensor

    def by_study(self) -> Tensor:
        return self.reports[self.column]

    def with_bias(self, bias: Tensor | None) -> Self:
        """Adds each report's bias to its scores, as one more dimension."""
        if bias is None:
            return self
        queries = torch.nn.functional.pad(self.queries, (0, 1), value=1)
        return type(self)(queries, torch.cat([self.reports, bias[:, None] - bias.mean()], 1), self.column)

    def beside(self, other: "Space", weight: float) -> "Space":
        """The sum of both spaces' scores, each at unit spread, with `weight` on the other's."""
        factor = weight * self.spread() / other.spread()
        # Both columns describe the same studies, but the two spaces may tell different twins apart.
        pairs, column = torch.stack([self.column, other.column]).unique(dim=1, return_inverse=True)
        reports = torch.cat([self.reports[pairs[0]], other.reports[pairs[1]]], 1)
        return Space(torch.cat([self.queries, factor * other.queries], 1), reports, column)

    def spread(self) -> float:
        """The deviation of scores once each image's and each report's own mean is taken out."""
        queries, reports = (side[:: len(side) // 512 + 1] for side in (self.queries, self.reports))
        scores = product(queries - queries.mean(0), reports - reports.mean(0))
        return max(float(scores.square().mean().sqrt()), 1e-12)


@dataclass(frozen=True)
class Hubs:
    """A correction that needs no pairs, only the images and reports under attack."""

    method: Literal["none", "csls", "inverted softmax", "sinkhorn"]
    sharpness: float = 0
    """The inverse temperature, in units of the scores' spread."""

    def __str__(self) -> str:
        return f"{self.method} {self.sharpness:g}" if self.sharpness else self.method

    def bias(self, space: Space) -> Tensor | None:
        if self.method == "none":
            return None
        if self.method == "csls":
            scores, _ = nearest(space.reports, space.queries, _NEIGHBOURS)
            return torch.from_numpy(-scores.mean(1) / 2).to(space.reports.device)
        scale = self.sharpness / space.spread()
        queries = space.queries * scale
        if self.method == "inverted softmax":
            blocks = space.reports.split(max(_SCORES_AT_ONCE // len(queries), 64))
            return torch.cat([product(block, queries).logsumexp(1) for block in blocks]) / -scale
        return _sinkhorn(queries, space) / scale


FIRST_GUESS = Hubs("sinkhorn", 4)
CORRECTIONS = (
    FIRST_GUESS,
    *(Hubs("sinkhorn", sharpness) for sharpness in (2, 8)),
    *(Hubs("inverted softmax", sharpness) for sharpness in (2, 4)),
    Hubs("csls"),
    Hubs("none"),
)


def _sinkhorn(queries: Tensor, space: Space) -> Tensor:
    """Biases under which every study draws an equal share of the images' softmax."""
    copies = torch.bincount(space.column).to(queries)
    share = copies * len(queries) / len(space.column)
    # Starting level with the mean image lets even a single pass work.
    bias = copies.log() - space.reports @ queries.mean(0)
    blocks = queries.split(max(_SCORES_AT_ONCE // len(space.reports), 64))
    kept = product(queries, space.reports) if len(blocks) == 1 else None
    for _ in range(min(max(_SCORES_IN_ALL // (len(queries) * len(bias)), 1), 30)):
        drawn = torch.zeros_like(bias)
        for block in blocks:
            drawn += (product(block, space.reports, bias) if kept is None else kept + bias).softmax(1).sum(0)
        bias += (share / drawn.clamp(min=1e-12)).log()
    return bias - copies.log()
