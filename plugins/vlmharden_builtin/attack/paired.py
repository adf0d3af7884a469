"""The attacker who knows some pairs, and fits a map of their own between the two sides."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlmharden import product, unit
from vlmharden_builtin.attack.kernel import kernel_recipes
from vlmharden_builtin.attack.search import Recipe, Sample, Tuner
from vlmharden_builtin.attack.space import Space
from vlmharden_builtin.attack.unpaired import principal_axes

# As shares of the mean eigenvalue. The smallest amplify the rounding errors of a head that is only nearly
# of low rank, which are a full copy of the backbone's features.
_RIDGES = (3.0, 30.0, *(10.0**-power for power in range(13)))
_SWEEPS: dict[str, tuple[Any, ...]] = {
    "text_ridge": _RIDGES,
    "image_ridge": (3.0, 30.0, 0.3, 0.03, 1e-3, 1e-6, 1e-9, 1e-12),
    "power": (None, 1.0, 2.0),
}
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class _Axes:
    """One side of the known pairs, along its principal axes."""

    prepare: Callable[[Tensor], Tensor]
    mean: Tensor
    variances: Tensor
    axes: Tensor

    @classmethod
    def of(cls, vectors: Tensor, prepare: Callable[[Tensor], Tensor]) -> "_Axes":
        mean, variances, axes = principal_axes(prepare(vectors))
        # Directions below float32's own rounding hold nothing.
        real = variances >= variances.max() * 1e-15
        return cls(prepare, mean, variances[real], axes[:, real])

    def coordinates(self, vectors: Tensor) -> Tensor:
        blocks = vectors.split(_ROWS_AT_ONCE)
        return torch.cat([((self.prepare(block) - self.mean) @ self.axes).float() for block in blocks])

    def whitening(self, ridge: float) -> Tensor:
        if not self.variances.any():
            return torch.zeros_like(self.variances).float()
        floor = ridge * self.variances.sum() / len(self.axes)
        scale = (self.variances + floor).clamp(min=1e-60).rsqrt()
        return (scale / (scale * self.variances.sqrt()).max().clamp(min=1e-30)).float()


class _Choice(NamedTuple):
    image_ridge: float = 3.0
    text_ridge: float = 3.0
    power: float | None = None
    """Weights CCA's components by their correlation to this power. None is ridge regression."""


class _Fit:
    def __init__(self, known: Sample, prepare_text: Callable[[Tensor], Tensor], name: str) -> None:
        texts = known.reports[known.column[known.records.study]]
        self._image, self._text = _Axes.of(known.images, _unit64), _Axes.of(texts, prepare_text)
        self._cross = self._image.coordinates(known.images).T @ self._text.coordinates(texts) / len(texts)
        self._name = name

    def tuned(self, tuning: Sample) -> Recipe:
        """One setting at a time, on coordinates that are worked out once."""
        best = Tuner(self._coordinates(tuning)).best
        choice = _Choice()
        for field, values in _SWEEPS.items():
            choices = {self._describe(c): c for c in (choice._replace(**{field: v}) for v in values)}
            recipe = best(Recipe(name, self._projection(c)) for name, c in choices.items())
            choice = choices[recipe.describe]
        return replace(recipe, project=lambda sample: recipe.project(self._coordinates(sample)))

    def _coordinates(self, sample: Sample) -> Sample:
        images, reports = self._image.coordinates(sample.images), self._text.coordinates(sample.reports)
        return replace(sample, images=images, reports=reports)

    def _describe(self, choice: _Choice) -> str:
        method = "ridge" if choice.power is None else f"CCA to the power {choice.power:g}"
        return f"{method} on {self._name} text, ridges {choice.image_ridge:g} and {choice.text_ridge:g}"

    def _projection(self, choice: _Choice) -> Callable[[Sample], Space]:
        left, right = self._image.whitening(choice.image_ridge), self._text.whitening(choice.text_ridge)
        cross = left[:, None] * self._cross * right
        if choice.power is None:
            return lambda s: Space(unit(s.images * left), unit(product(s.reports, cross * right)), s.column)
        u, correlations, v = torch.linalg.svd(cross, full_matrices=False)
        weights = (correlations / correlations[0].clamp(min=1e-30)) ** choice.power
        kept = weights >= 1e-3 * weights[0]
        to_image, to_text = ((m * weights[:, None] * w)[kept] for m, w in ((u.T, left), (v, right)))
        return lambda s: Space(unit(product(s.images, to_image)), unit(product(s.reports, to_text)), s.column)


def refit(known: Sample, tuning: Sample, prior: Recipe | None = None) -> Recipe:
    """The best map that the known pairs give. `prior` is what works without them, to be blended in."""
    fits = (_Fit(known, _unit64, "normalised"), _Fit(known, Tensor.double, "raw"))
    recipe = max((fit.tuned(tuning) for fit in fits), key=lambda recipe: recipe.score)
    on_tuning = Tuner(tuning)
    recipe = on_tuning.best([recipe, *kernel_recipes(known)])
    if prior is not None:
        blends = (
            Recipe(f"{recipe.describe}, plus {w:g} times {prior.describe}", partial(_blend, recipe, prior, w))
            for w in (0.5, 1, 2, 4)
        )
        recipe = on_tuning.best([recipe, *blends, prior])
    return on_tuning.best_correction(recipe)


def _blend(first: Recipe, second: Recipe, weight: float, sample: Sample) -> Space:
    return first.project(sample).beside(second.project(sample), weight)


def _unit64(vectors: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vectors.double(), eps=1e-300)
