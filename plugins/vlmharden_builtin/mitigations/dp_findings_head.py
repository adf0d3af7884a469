"""The default mitigation. Noise only scrambles a space; cutting its rank removes what an attacker needs."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from vlmharden import (
    DpOptions,
    Mechanism,
    Mitigated,
    Mitigation,
    MitigationContext,
    Outline,
    train_privately,
    unit,
)
from vlmharden_builtin.mitigations.findings import Contrasts, constant_direction, findings_head
from vlmharden_builtin.mitigations.low_rank import WIDE, row_basis
from vlmharden_builtin.mitigations.sentences import public_sentences


class DpFindingsHeadOptions(DpOptions):
    drift: float = Field(0.2, gt=0)
    """How far noise alone would move a finding's direction, as a share of its length."""
    blur: float | None = Field(None, ge=0)
    """The length of a random vector added to each direction that the head reads, as a share of its own.

    It costs text AUROC and lowers linkage. By default 1.5 for 256 or more text features, and 0 below, where
    a random direction holds too much of the report.
    """


class FindingsClassifier:
    """Scores images against the findings' directions. A row's loss involves that row and public text only."""

    def __init__(self, context: MitigationContext, directions: Tensor, findings: Sequence[str]) -> None:
        records = context.train.records
        self.layer = nn.utils.skip_init(nn.Linear, directions.shape[1], len(findings), device=context.device)
        self.layer.requires_grad_(False).weight.copy_(normalize(directions))
        self.layer.bias.zero_()
        self._images = unit(context.train.image.embeddings)
        labels = records.labels[:, [records.label_names.index(name) for name in findings]]
        self._labels = torch.from_numpy(labels).to(self._images)
        # An image's cosine with a fixed direction varies by about one over the root of the width.
        self.scale = math.sqrt(directions.shape[1]) * 2

    def losses(self, rows: NDArray[np.int64]) -> Tensor:
        index = torch.from_numpy(rows).to(self._images.device)
        labels = self._labels.index_select(0, index)
        logits = self.scale * self.layer(self._images.index_select(0, index))
        return binary_cross_entropy_with_logits(logits, labels, (labels >= 0).float(), reduction="none").sum(
            1
        )


class DpFindingsHead(Mitigation):
    """Cuts the text head to the declared findings' directions, and tunes those by DP-SGD."""

    name = "dp-findings-head"
    privacy = "dp"
    gives_up = "Free text and undeclared findings no longer work: the text side keeps only what was declared."
    options: DpFindingsHeadOptions

    def check(self, outline: Outline) -> None:
        Contrasts.of(outline)
        self.options.calibrate(self.name, outline.n_patients)

    def apply(self, context: MitigationContext) -> Mitigated:
        contrasts, old = Contrasts.of(context.outline), context.checkpoint.text.head
        features = context.text_features(contrasts.prompts).cpu()
        prompts, embeddings = old.before(features).double(), old(features)
        directions = contrasts.directions(embeddings)
        reads = self._blurred(directions @ old.projection.weight.double(), prompts, context)

        mechanisms = []
        if labelled := [
            i for i, name in enumerate(contrasts.findings) if name in context.outline.label_names
        ]:
            mechanisms = [self.options.calibrate(self.name, context.outline.n_patients)]
            names = [contrasts.findings[i] for i in labelled]
            directions[labelled] = self._tuned(context, directions[labelled], names, mechanisms[0])

        # Only a head without a bias uses these, but every head mitigation leaves them cached for the next.
        sentences = context.text_features(public_sentences(context.outline, 256)).cpu()
        constant = constant_direction(prompts, old.before(sentences).double())
        head = findings_head(
            old,
            contrasts,
            prompts=prompts,
            reads=reads,
            directions=directions,
            like=embeddings,
            constant=constant,
        )
        return Mitigated(context.checkpoint.with_heads(text=head), mechanisms)

    def _blurred(self, reads: Tensor, prompts: Tensor, context: MitigationContext) -> Tensor:
        """The random vectors are blind to the prompts, so zero-shot scores stay. They are no secret."""
        blur = 1.5 * (reads.shape[1] >= WIDE) if self.options.blur is None else self.options.blur
        generator = torch.Generator().manual_seed(context.outline.settings.run.seed)
        noise = torch.randn(reads.shape, generator=generator, dtype=reads.dtype)
        span = row_basis(prompts)
        noise = normalize(noise - noise @ span.T @ span, eps=1e-3)
        return torch.addcmul(reads, noise, reads.norm(dim=1, keepdim=True), value=blur)

    def _tuned(
        self, context: MitigationContext, directions: Tensor, findings: Sequence[str], mechanism: Mechanism
    ) -> Tensor:
        classifier = FindingsClassifier(context, directions, findings)
        # Under noise, Adam walks each weight by about its rate times the root of the steps.
        rate = self.options.drift / math.sqrt(directions.shape[1] * mechanism.steps)
        groups = [
            {"params": [classifier.layer.weight], "lr": rate},
            {"params": [classifier.layer.bias], "lr": 0.1 / math.sqrt(mechanism.steps)},
        ]
        with context.progress.bar("Tuning the findings", mechanism.steps) as advance:
            train_privately(
                [classifier.layer],
                classifier.losses,
                context.train.records.patient,
                mechanism,
                clip_norm=classifier.scale,
                optimizer=torch.optim.Adam(groups),
                advance=advance,
            )
        lengths: Tensor = directions.norm(dim=1, keepdim=True)
        return normalize(classifier.layer.weight.cpu().double()) * lengths
