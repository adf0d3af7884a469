"""A nonlinear attacker: kernel ridge from images to reports, scored by a Gaussian likelihood ratio."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product as combinations

import torch
from torch import Tensor

from vlmharden import product, unit
from vlmharden_builtin.attack.search import Recipe, Sample
from vlmharden_builtin.attack.space import Space
from vlmharden_builtin.attack.unpaired import principal_axes

_MOST_PAIRS = 2000
_MOST_DIRECTIONS = 64
_SHARPNESS = 0.3


def kernel_recipes(known: Sample) -> Iterator[Recipe]:
    images = unit(known.images[:_MOST_PAIRS])
    texts = known.reports[known.column[known.records.study[:_MOST_PAIRS]]]
    centre, variances, axes = principal_axes(texts)
    leading = variances.argsort(descending=True)[: min(_MOST_DIRECTIONS, len(texts) // 4)]
    leading = leading[variances[leading] > 1e-10 * variances.max()]
    mean, image_variances, image_axes = principal_axes(images)
    if not (len(leading) and image_variances.any()):
        return
    to_targets = axes[:, leading] / variances[leading].sqrt()
    targets = (texts - centre) @ to_targets

    for image_ridge, ridge in combinations((0.03, 3.0), (0.1, 1.0)):
        scale = (image_variances + image_ridge * image_variances.sum() / len(mean)).rsqrt()
        scale *= (_SHARPNESS / (image_variances * scale**2).sum()).sqrt()
        similarity = partial(_similarity, images, mean.float(), (image_axes * scale).T.float())
        gram = similarity(images).double()
        inverse = torch.linalg.inv(gram + ridge * torch.eye(len(gram), device=gram.device))
        weights = inverse @ targets
        errors = weights / inverse.diagonal()[:, None]  # Each as if its pair had been left out.
        spread, directions = torch.linalg.eigh(errors.T @ errors / len(errors))
        whiten = directions / spread.clamp(min=1e-6).sqrt()

        project = partial(
            _likelihood_ratios, similarity, (weights @ whiten).T.float(), centre, to_targets, whiten
        )
        yield Recipe(f"kernel ridge, ridges {image_ridge:g} and {ridge:g}", project)


def _likelihood_ratios(
    similarity: Callable[[Tensor], Tensor],
    predict: Tensor,
    centre: Tensor,
    to_targets: Tensor,
    whiten: Tensor,
    sample: Sample,
) -> Space:
    """A report's likelihood given the image, over its likelihood among reports, up to a constant."""
    predicted = torch.cat([product(similarity(unit(part)), predict) for part in sample.images.split(4096)])
    reports = torch.cat([(part - centre) @ to_targets for part in sample.reports.split(4096)])
    bias = (reports.square().sum(1) - (reports @ whiten).square().sum(1)) / 2
    return Space(predicted, (reports @ whiten).float(), sample.column).with_bias(bias.float())


def _similarity(anchors: Tensor, mean: Tensor, transform: Tensor, images: Tensor) -> Tensor:
    left, right = (product(each - mean, transform) for each in (images, anchors))
    exponent = product(2 * left, right, -right.square().sum(1)) - left.square().sum(1, keepdim=True)
    return exponent.clamp_(-60, 0).exp_()
