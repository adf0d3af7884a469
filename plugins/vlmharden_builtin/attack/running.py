"""A chosen recipe, run against the rows under audit."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from vlmharden import AuditContext, Measurement, NotApplicable, Pairs, Pool, Rivals, count_rivals, recall
from vlmharden_builtin.attack.search import Recipe, Sample
from vlmharden_builtin.attack.space import Space
from vlmharden_builtin.audits.hard_negatives import HardNegatives, HardNegativesOptions

Pools = dict[tuple[str, int], Pool]
"""By the metric's prefix and the pool's size."""


class Attack:
    """It keeps counts and biases, and no vectors."""

    def __init__(self, recipe: Recipe, pairs: Pairs, sample: Callable[[Pairs], Sample]) -> None:
        self.recipe = recipe
        self._pairs = pairs
        self._sample = sample
        self._bias: list[Tensor | None] = []
        self._in_blocks: dict[int, Rivals] = {}

    def space(self) -> Space:
        space = self.recipe.project(self._sample(self._pairs))
        self._bias = self._bias or [self.recipe.hubs.bias(space)]
        return space.with_bias(self._bias[0])

    @cached_property
    def rivals(self) -> Rivals:
        space = self.space()
        return self._pairs.rank(space.queries, space.by_study())

    def random_pool(self, size: int, seed: int) -> Pool:
        if self.recipe.hubs.method == "none" or size == self._pairs.records.n_studies:
            return Pool.random(self.rivals, size)
        if size not in self._in_blocks:
            self._in_blocks[size] = self._rank_in_blocks(size, seed)
        return Pool.random(self._in_blocks[size], size)

    def pools(self, context: AuditContext) -> Pools:
        """The gate's pool, the full pool, and the hard negatives."""
        records = context.test.records
        sizes = sorted({context.gate_pool, records.n_studies})
        pools = {("", size): self.random_pool(size, context.settings.run.seed) for size in sizes}
        hard = context.settings.plugins[HardNegatives.name]
        assert isinstance(hard, HardNegativesOptions)
        with suppress(NotApplicable):
            size = hard.pool_for(records)
            pools["hard-", size] = Pool.nearest(self.rivals, size)
        return pools

    def measurements(self, context: AuditContext, params: Mapping[str, int | str]) -> Iterator[Measurement]:
        details = {"method": self.recipe.describe, "hubs": str(self.recipe.hubs)}
        return recalls(self.pools(context), context, params, details)

    def _rank_in_blocks(self, size: int, seed: int) -> Rivals:
        """Whoever holds just one pool's images and reports corrects for hubs within it, and does better.

        So the studies are dealt into pools, of which the last is filled up from the first.
        """
        space, study = self.recipe.project(self._sample(self._pairs)), self._pairs.records.study
        turn = np.random.default_rng(seed).permutation(len(space.column))
        place = turn.argsort()[study]
        counts = np.empty((3, len(study), 1), np.int32)
        for start in range(0, len(turn), size):
            rows = np.flatnonzero((truth := (place - start) % len(turn)) < size)
            distinct, column = space.column[np.roll(turn, -start)[:size]].unique(return_inverse=True)
            block = Space(space.queries[rows], space.reports[distinct], column)
            block = block.with_bias(self.recipe.hubs.bias(block))
            found = count_rivals(block.queries, block.by_study(), truth[rows])
            own = place[rows] >= start
            counts[:, rows[own]] = np.stack([found.above, found.tied, found.total])[:, own]
        return replace(self.rivals, above=counts[0], tied=counts[1], total=counts[2])


def recalls(
    pools: Pools, context: AuditContext, params: Mapping[str, int | str], details: Mapping[str, str]
) -> Iterator[Measurement]:
    for (prefix, _), pool in pools.items():
        yield recall(pool, context.test.records.patient, prefix=prefix, params=params, details=details)
