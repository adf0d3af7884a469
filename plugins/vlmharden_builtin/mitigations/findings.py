"""A text head that keeps the declared findings' directions and nothing else."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vlmharden import CHEXPERT_FINDINGS, Head, InputError, Outline
from vlmharden_builtin.mitigations.low_rank import row_basis, set_low_rank

_PROMPT_WEIGHT = 10


def declared_findings(outline: Outline) -> list[str]:
    findings = outline.settings.prompts.declared(outline.label_names)
    if not findings:
        example = ", ".join(f'"{name}"' for name in CHEXPERT_FINDINGS)
        raise InputError(
            "The release keeps only declared findings, and the cohort has no labels to take them from. "
            "Name its label columns in cohort.labels, or declare findings, such as the 14 of CheXpert: "
            f"--set 'prompts.findings=[{example}]'"
        )
    return findings


@dataclass(frozen=True, eq=False)
class Contrasts:
    """The prompts, and the differences among them to keep: one per finding, then per extra prompt."""

    findings: list[str]
    prompts: list[str]
    matrix: Tensor
    """Contrasts x prompts. Each row sums to zero."""

    @classmethod
    def of(cls, outline: Outline) -> Self:
        findings, settings = declared_findings(outline), outline.settings.prompts
        positive, negative = settings.of(findings)
        prompts = list(dict.fromkeys([*positive, *negative, *settings.extra]))
        one_hot = torch.eye(len(prompts), dtype=torch.float64)
        ups, downs, extras = (
            one_hot[[prompts.index(p) for p in side]] for side in (positive, negative, settings.extra)
        )
        if (ups == downs).all(1).any():
            raise InputError(
                "prompts.positive and prompts.negative give the same sentence. Make them differ."
            )
        return cls(findings, prompts, torch.cat([ups - downs, extras - downs.mean(0)]))

    def directions(self, embeddings: Tensor) -> Tensor:
        """What zero-shot scoring multiplies an image by, from the prompts' embeddings."""
        directions = self.matrix @ normalize(embeddings.cpu().double())
        if 2 * len(directions) > embeddings.shape[1]:
            raise InputError(
                f"{len(directions)} findings and extra prompts would keep most of this model's "
                f"{embeddings.shape[1]} dimensions. Declare at most half as many in prompts.findings."
            )
        if (norms := directions.norm(dim=1)).min() < 1e-5:
            name = [*self.findings, *["an extra prompt"] * len(norms)][int(norms.argmin())]
            raise InputError(f"The model reads both prompts for {name} alike. Reword them under [prompts].")
        return directions


def findings_head(
    head: Head,
    contrasts: Contrasts,
    *,
    features: Callable[[Sequence[str]], Tensor],
    sentences: Sequence[str],
    reads: Tensor,
    directions: Tensor,
    like: Tensor,
) -> Head:
    """A copy of `head` whose projection sees only `reads`, and whose contrasts point along `directions`.

    `features` runs the head's backbone, `sentences` are public and of the kind that it will meet, and `like`
    holds the prompts' former embeddings, whose size and common part are kept.
    """
    head = deepcopy(head).cpu()
    prompts = head.before(features(contrasts.prompts).cpu()).double()
    scores = prompts @ reads.T
    # In these coordinates, contrast j is one step along axis j.
    coordinates = scores @ torch.linalg.pinv(contrasts.matrix @ scores, rtol=1e-6)
    size = like.double().norm(dim=1).mean().cpu()
    targets = _level(coordinates @ directions, contrasts, directions, normalize(like.cpu().double()).mean(0))
    if head.projection.bias is None:
        others = head.before(features(sentences).cpu()).double()
        reads = torch.cat(
            [reads, _constant_direction(torch.cat([prompts] * _PROMPT_WEIGHT + [others]))[None]]
        )
    set_low_rank(head.projection, reads, prompts, targets * size)
    return head


def _level(points: Tensor, contrasts: Contrasts, directions: Tensor, common: Tensor) -> Tensor:
    """Shifts the prompts so that both ends of each contrast are equally long.

    Normalising them then leaves their difference along its direction, so zero-shot rankings are kept.
    """
    middles = contrasts.matrix.abs() @ points / 2
    shift = torch.linalg.pinv(directions, rtol=1e-6) @ (middles * directions).sum(1)
    span = row_basis(directions)
    levelled: Tensor = points - shift + common - common @ span.T @ span
    return levelled


def _constant_direction(features: Tensor) -> Tensor:
    """The direction along which texts differ least for their size. It stands in for a missing bias."""
    mean = features.mean(0)
    covariance = (features - mean).T @ (features - mean)
    ridge = covariance.trace() / len(mean) * 0.01
    direction: Tensor = torch.linalg.solve(covariance + ridge * torch.eye(len(mean)), mean)
    return direction
