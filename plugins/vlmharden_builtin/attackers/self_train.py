"""Learning from one's own guesses: a few weak links can grow into a map as good as one from true pairs."""

from collections.abc import Sequence

import torch
from pydantic import Field

from vlmharden import Attacker, Cca, Options, Sample, Scorer, Whitened, World, balance, standardise
from vlmharden_builtin.attackers.joined import joined
from vlmharden_builtin.attackers.refit import refitted

_SHARPNESS = 4
_RIDGES = (2.0, 0.02)
_PATIENCE = 2
_LEAST_GAIN = 1.01


class SelfTrainOptions(Options):
    rounds: int = Field(12, ge=4)
    """At most. It stops after two rounds that gain nothing."""


class SelfTrain(Attacker):
    """Takes its own surest links for true pairs, fits on them, and repeats. It needs no pair to start."""

    name = "self-train"
    options: SelfTrainOptions

    def fit(self, world: World, known: Sample) -> Scorer:
        start, pools = refitted(world, known), world.unpaired()
        best = scorer = start
        highest, stale = world.quality(start, attributes=True), 0
        for _ in range(self.options.rounds):
            scorer = world.fuse([start, *_refit_on_guesses(scorer, known, pools)])
            quality = world.quality(scorer, attributes=True)
            stale = 0 if quality > _LEAST_GAIN * highest else stale + 1
            if quality > highest:
                best, highest = scorer, quality
            if stale == _PATIENCE:
                break
        return best


def _refit_on_guesses(scorer: Scorer, known: Sample, pools: Sequence[Sample]) -> list[Scorer]:
    """The surer half of each pool's images, each with the mean of its likely reports."""
    pairs = [joined(known)]
    for pool in pools:
        images, reports = joined(pool)
        odds = balance(_SHARPNESS * standardise(scorer(pool).to(images)), pool.allowed)
        surest = odds.amax(1).topk(len(images) // 2).indices
        pairs.append((images[surest], odds[surest].clamp(min=-30).exp() @ reports))
    left, right = (Whitened.of(torch.cat(side)) for side in zip(*pairs, strict=True))

    def scorer_of(ridge: float) -> Scorer:
        cca = Cca.fit(left, right, (ridge, ridge))
        return lambda sample: cca.scores(*joined(sample))

    return [scorer_of(ridge) for ridge in _RIDGES]
