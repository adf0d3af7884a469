"""A text head that keeps the declared findings' directions and nothing else."""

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
    prompts: Tensor,
    reads: Tensor,
    directions: Tensor,
    like: Tensor,
    constant: Tensor | None = None,
) -> Head:
    """A copy of `head` whose projection sees only `reads`, and whose contrasts point along `directions`.

    `prompts` are the prompts' inputs to the projection, and `like` their former embeddings. `constant` is a
    direction along which every text measures about 1, and stands in for a missing bias.
    """
    head = deepcopy(head).cpu()
    # In these coordinates, contrast j is one step along axis j.
    steps = torch.linalg.pinv(contrasts.matrix @ prompts @ reads.T, rtol=1e-6).T @ reads
    offset = _levelling(prompts @ steps.T @ directions, contrasts, directions)
    if head.projection.bias is None:
        if constant is not None:
            # Folded into the other directions: alone, an attacker would amplify its variation.
            reads = steps = steps + offset.outer(constant)
        targets = prompts @ steps.T @ directions
    else:
        common, span = normalize(like.double()).mean(0), row_basis(directions)
        targets = (prompts @ steps.T + offset) @ directions + common - common @ span.T @ span
    set_low_rank(head.projection, reads, prompts, targets * like.norm(dim=1).mean())
    return head


def constant_direction(prompts: Tensor, others: Tensor) -> Tensor:
    """A ridge regression of 1 on texts' features, in which the prompts count most."""
    features = torch.cat([prompts * _PROMPT_WEIGHT, others])
    ones = torch.cat([torch.full_like(prompts[:, 0], _PROMPT_WEIGHT), torch.ones_like(others[:, 0])])
    ridge = 0.1 * others.var(0).mean() * len(others) * torch.eye(features.shape[1])
    direction: Tensor = torch.linalg.solve(features.T @ features + ridge, features.T @ ones)
    return direction


def _levelling(points: Tensor, contrasts: Contrasts, directions: Tensor) -> Tensor:
    """The shift, in steps along `directions`, that makes both ends of each contrast equally long.

    Normalising the prompts then leaves their difference along its direction, so zero-shot rankings are kept.
    """
    middles = contrasts.matrix.abs() @ points / 2
    shift: Tensor = -torch.linalg.pinv(directions @ directions.T, rtol=1e-9) @ (middles * directions).sum(1)
    return shift
