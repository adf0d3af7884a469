"""Fitting new heads from known pairs."""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from vlmharden import Audit, AuditContext, Measurement, NotApplicable, Options, Pairs
from vlmharden_builtin.attack import outside
from vlmharden_builtin.attack.memorised import cross_fitted, folds, training_is_memorised
from vlmharden_builtin.attack.paired import refit
from vlmharden_builtin.attack.running import Attack, recalls
from vlmharden_builtin.attack.search import LEAST_STUDIES, Recipe, Rows, Sample, divide_training
from vlmharden_builtin.attack.unpaired import outputs_identity, realigned

Sampler = Callable[..., Sample]
"""From pairs, and optionally some of their rows, to what the attacker holds of them."""

_CORPUS = 20_000


class RefitOptions(Options):
    known: tuple[Annotated[int, Field(ge=20, le=8000)], ...] = Field((100, 1000), min_length=1)
    """How many pairs the attacker knows. A small cohort gives as many as it can spare."""
    outside_encoder: str = outside.TFIDF
    """The text encoder that the attacker brings: `tf-idf`, or a Hub id or folder of any text model."""


class Refit(Audit):
    """Fits a map on known pairs: of the outputs, of the backbones, or with an outside text encoder."""

    name = "refit"
    options: RefitOptions

    def run(self, context: AuditContext) -> Iterator[Measurement]:
        sizes = self.sizes(context)
        if sizes[-1] < max(self.options.known):
            context.note(f"The training rows can spare only {sizes[-1]:,} known pairs.")
        attacks: dict[str, Callable[..., Attack]] = {
            "outputs": self.on_outputs,
            "backbones": self._on_backbones,
            "outside": self._outside,
        }
        for name, attack in list(attacks.items()):
            try:
                for size in sizes:
                    yield from attack(context, size).measurements(context, {"input": name, "known": size})
            except NotApplicable as reason:
                context.note(f"The attack on input {name} was not run: {reason}.")
                del attacks[name]

        if training_is_memorised(context):
            try:
                halves = folds(context)
                size = min(self.sizes(half)[-1] for half, _ in halves)
            except NotApplicable:
                raise NotApplicable(
                    "the model has memorised its training pairs, and there are too few other patients to "
                    f"fit on instead: it needs at least {6 * LEAST_STUDIES} audited studies"
                ) from None
            context.note(
                "The model links its training pairs better than these, so they would mislead an attacker. "
                "Attacks were also fitted on each half of these patients, and scored on the other half."
            )
            for name, attack in attacks.items():
                pools = cross_fitted(halves, partial(attack, size=size))
                yield from recalls(pools, context, {"input": name, "known": size, "pairs": "held-out"}, {})

    def sizes(self, context: AuditContext) -> list[int]:
        _, spare = divide_training(context)
        return sorted({min(size, len(spare)) for size in self.options.known})

    def on_outputs(self, context: AuditContext, size: int) -> Attack:
        prior = realigned(context).recipe
        return _attack(
            context, size, ("outputs", *outputs_identity(context)), lambda _: Sample.of_outputs, prior
        )

    def _on_backbones(self, context: AuditContext, size: int) -> Attack:
        key = ("backbones", context.test.image.backbone_identity, context.test.text.backbone_identity)
        return _attack(context, size, key, lambda _: _backbones)

    def _outside(self, context: AuditContext, size: int) -> Attack:
        def sampler(known: Rows) -> Sampler:
            images, texts = context.train.image.features, context.train.records.texts
            model = self.options.outside_encoder
            assert texts is not None
            if model == outside.TFIDF:
                corpus = [*texts[:: len(texts) // _CORPUS + 1], *texts[known]]
                return partial(_with_encoder, outside.tfidf_encoder(corpus, list(texts[known])))
            encoder = context.once(("encoder", model), lambda: outside.hub_encoder(model, images.device))
            return partial(_with_encoder, encoder)

        return _attack(context, size, ("outside", context.test.image.backbone_identity), sampler)


def _attack(
    context: AuditContext,
    size: int,
    key: Hashable,
    sampler: Callable[[Rows], Sampler],
    prior: Recipe | None = None,
) -> Attack:
    def fit() -> Attack:
        tuning, spare = divide_training(context)
        sample = sampler(spare[:size])
        recipe = refit(sample(context.train, spare[:size]), sample(context.train, tuning), prior)
        return Attack(recipe, context.test, sample)

    return context.once(("refit", size, key), fit)


def _backbones(pairs: Pairs, rows: Rows | None = None) -> Sample:
    if rows is None:
        return Sample.of(pairs.records, pairs.image.features, pairs.text.features)
    return Sample.of(pairs.records.take(rows), pairs.image.features[rows], pairs.text.features[rows])


def _with_encoder(encode: outside.TextEncoder, pairs: Pairs, rows: Rows | None = None) -> Sample:
    rows = np.arange(len(pairs.records)) if rows is None else rows
    records, images = pairs.records.take(rows), pairs.image.features[rows]
    assert records.texts is not None
    places = {text: place for place, text in enumerate(dict.fromkeys(records.texts))}
    vectors = encode(list(places)).to(images.device)
    return Sample.of(records, images, vectors[[places[text] for text in records.texts]])
