"""Undoing a shifted or stretched space without any pairs."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from vlmharden import Attacker, Sample, Scorer, World, principal_axes, unit

_RIDGES = (10, 1, 0.1, 1e-3)


class Realign(Attacker):
    """With no pairs: cosine search in each space that both sides share, as it is, centred or whitened."""

    name = "realign"

    def levels(self) -> Sequence[int]:
        return (0,)

    def fit(self, world: World, known: Sample) -> Scorer:
        return world.fuse(realigned(world))


def realigned(world: World) -> list[Scorer]:
    """One scorer for each aligned block."""
    return [
        world.once("realigned", partial(_realigned, world, name), images=[name], reports=[name])
        for name in world.aligned
    ]


def _realigned(world: World, name: str) -> Scorer:
    pools = world.unpaired()
    sides = ([pool.images[name] for pool in pools], [pool.reports[name] for pool in pools])
    image_maps, report_maps = (_maps(unit(torch.cat(side))) for side in sides)

    def scorer(image_map: Callable[[Tensor], Tensor], report_map: Callable[[Tensor], Tensor]) -> Scorer:
        return lambda s: unit(image_map(unit(s.images[name]))) @ unit(report_map(unit(s.reports[name]))).T

    return world.best(map(scorer, image_maps, report_maps))


def _maps(vectors: Tensor) -> list[Callable[[Tensor], Tensor]]:
    """Centring comes first, as the choice where there are no rows to tune on."""
    mean, variances, axes = (each.float() for each in principal_axes(vectors))

    def whiten(ridge: float, given: Tensor) -> Tensor:
        shrink = (1 + variances / (ridge * variances.mean()).clamp(min=1e-30)).rsqrt()
        return (given - mean) @ axes * shrink @ axes.T

    return [lambda given: given - mean, lambda given: given, *(partial(whiten, ridge) for ridge in _RIDGES)]
