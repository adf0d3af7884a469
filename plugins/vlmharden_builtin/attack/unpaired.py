"""The attacker who has the model's outputs and no pairs."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from vlmharden import AuditContext, NotApplicable, product, unit
from vlmharden_builtin.attack.running import Attack
from vlmharden_builtin.attack.search import Recipe, Sample, Tuner, divide_training
from vlmharden_builtin.attack.space import Hubs, Space

_COVARIANCE_ROWS = 8192


def principal_axes(vectors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variances and their axes as columns. In float64: a leak may sit in the tiniest."""
    vectors = vectors[:: len(vectors) // _COVARIANCE_ROWS + 1].double()
    mean = vectors.mean(0)
    centred = vectors - mean
    if len(vectors) < vectors.shape[1]:
        _, singular, axes = torch.linalg.svd(centred, full_matrices=False)
        return mean, singular.square() / len(vectors), axes.T
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(vectors))
    return mean, variances.clamp(min=0), axes


def _centre(vectors: Tensor) -> Tensor:
    return vectors - vectors.mean(0)


def _whiten(ridge: float, vectors: Tensor) -> Tensor:
    _, variances, axes = principal_axes(vectors)
    shrink = (1 + variances / (ridge * variances.sum() / len(axes)).clamp(min=1e-30)).rsqrt()
    centred = _centre(vectors)
    return centred + product(centred, ((axes * (shrink - 1)) @ axes.T).float())


def _each_side(transform: Callable[[Tensor], Tensor], sample: Sample) -> Space:
    images, reports = (unit(transform(unit(side))) for side in (sample.images, sample.reports))
    return Space(images, reports, sample.column)


_UNCHANGED = Recipe("unchanged", partial(_each_side, lambda vectors: vectors))
_CENTRED = Recipe("centred", partial(_each_side, _centre))
_WHITENED = [
    Recipe(f"whitened, ridge {r:g}", partial(_each_side, partial(_whiten, r))) for r in (10, 1, 0.1, 1e-3)
]


def outputs_identity(context: AuditContext) -> tuple[str | None, str | None]:
    return context.test.image.identity, context.test.text.identity


def cosine(context: AuditContext) -> Attack:
    attack = Attack(Recipe("cosine", _UNCHANGED.project, Hubs("none")), context.test, Sample.of_outputs)
    attack.rivals = context.test.rivals
    return attack


def realigned(context: AuditContext) -> Attack:
    """With no training rows to tune on, it centres each side and applies Sinkhorn."""

    def tune() -> Attack:
        try:
            tuning, _ = divide_training(context)
        except NotApplicable:
            return Attack(_CENTRED, context.test, Sample.of_outputs)
        tuner = Tuner(Sample.of_outputs(context.train, tuning))
        recipe = tuner.best_correction(tuner.best([_CENTRED, _UNCHANGED, *_WHITENED]))
        return Attack(recipe, context.test, Sample.of_outputs)

    return context.once(("realign", *outputs_identity(context)), tune)
