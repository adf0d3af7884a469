"""The contract of attackers. A weak one gives a false pass, and one that cheats hides what a model adds."""

from dataclasses import replace

import torch

from vlmharden.evaluate.attacker import Attacker
from vlmharden.evaluate.blocks import Access
from vlmharden.measure.audit import AuditContext
from vlmharden.measure.pairs import Pairs
from vlmharden.testing.audits import AuditContract

_NOISE = 0.06
"""About two standard errors of a Recall@1 on the synthetic cohort."""


class AttackerContract(AuditContract):
    plugin: type[Attacker]

    def test_it_finds_the_leak_in_a_model_that_links(self) -> None:
        linked, unlinked = (self._linked(self.context(link), "outputs") for link in (1.0, 0.0))
        self.require(linked > unlinked + 2 * _NOISE, "links no more with a model that gives every pair away.")

    def test_it_links_nothing_where_there_is_nothing_to_find(self) -> None:
        context = self.context(0.0)
        blind = replace(context, test=_with_noise(context.test, 0), training=_with_noise(context.train, 1))
        self.require(
            self._linked(blind, "outputs") < _NOISE,
            "links images of pure noise to their reports. It may use only its world and the known pairs.",
        )

    def test_it_does_no_worse_for_having_more_blocks(self) -> None:
        context = self.context(0.7)
        public, outputs, weights = (self._linked(context, each) for each in ("public", "outputs", "weights"))
        self.require(
            outputs > public - _NOISE and weights > outputs - _NOISE,
            "does worse with more blocks, which makes a release look safe. Combine them with world.fuse.",
        )

    def _linked(self, context: AuditContext, access: Access) -> float:
        attacker = self.create(self.session())
        assert isinstance(attacker, Attacker)
        return max(float(attack.hits.mean()) for attack in attacker.attempts(context, access, False))


def _with_noise(pairs: Pairs, seed: int) -> Pairs:
    noise = torch.randn(pairs.image.features.shape, generator=torch.Generator().manual_seed(seed + 10))
    return replace(
        pairs, image=replace(pairs.image, load=lambda: noise, public={"pixels": lambda rows: noise[rows]})
    )
