"""DP training, against opacus's ghost clipping on the same loss and batch.

Opacus clips each row, so a patient must be one sample of equally many rows. Padding a whole batch to its
largest patient would be unfair to it; it gets buckets of patients within a factor of two in size.
"""

import warnings
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, normalize

from benchmarks.common import Row, seconds
from benchmarks.pairs import synthetic_pairs
from vlmharden import Head, Mechanism, Pairs, Records, Side
from vlmharden.privacy.clipping import PatientRows, clipped_sum
from vlmharden.privacy.training import noisy_gradients
from vlmharden_builtin.mitigations.centres import Ball
from vlmharden_builtin.mitigations.dp_head import ContrastiveHeads
from vlmharden_builtin.mitigations.tuning import FindingsClassifier

CLIP_NORM, RATE, STEPS = 1.0, 0.05, 20


class GhostClipping:
    def __init__(self, layers: list[nn.Linear], losses: Callable[..., Tensor], patient: np.ndarray) -> None:
        self.layers = nn.ModuleList(deepcopy(layers)).requires_grad_().train()
        self.module = GradSampleModuleFastGradientClipping(
            self.layers, max_grad_norm=CLIP_NORM, loss_reduction="sum"
        )
        self.losses = losses
        self.sizes = np.bincount(patient)
        self.rows, self.starts = np.argsort(patient, kind="stable"), self.sizes.cumsum() - self.sizes

    def clipped_sum(self, patients: np.ndarray) -> list[Tensor]:
        sums = [torch.zeros_like(parameter) for parameter in self.layers.parameters()]
        bucket_of = np.ceil(np.log2(self.sizes[patients]))
        for bucket in np.unique(bucket_of):
            members = patients[bucket_of == bucket]
            sizes = self.sizes[members, None]
            place = np.arange(sizes.max())
            rows = self.rows[self.starts[members, None] + np.minimum(place, sizes - 1)]
            each = (self.losses(self.layers, rows) * torch.from_numpy((place < sizes) / sizes).float()).sum(1)
            each.sum().backward(retain_graph=True)
            weights = self.module.get_clipping_coef()
            self.module.zero_grad()
            self.module.disable_hooks()
            gradients = torch.autograd.grad((weights * each).sum(), list(self.layers.parameters()))
            self.module.enable_hooks()
            for total, gradient in zip(sums, gradients, strict=True):
                total += gradient
        return sums

    def steps(self) -> None:
        for _ in range(STEPS):
            for total in self.clipped_sum(np.flatnonzero(np.random.random(len(self.sizes)) < RATE)):
                total += torch.randn_like(total)


def _take(table: Tensor, rows: np.ndarray) -> Tensor:
    return table.index_select(0, torch.from_numpy(rows.ravel())).view(*rows.shape, -1)


def _contrastive(
    context: SimpleNamespace, negatives: Tensor, layers: nn.ModuleList, rows: np.ndarray
) -> Tensor:
    images = normalize(layers[0](_take(context.train.image.features, rows)), dim=-1)
    own = (images * normalize(layers[1](_take(context.train.text.features, rows)), dim=-1)).sum(
        -1, keepdim=True
    )
    others = normalize(negatives @ layers[1].weight.detach().T)
    return -(context.checkpoint.logit_scale * torch.cat([own, images @ others.T], -1)).log_softmax(-1)[..., 0]


def _findings(
    images: Tensor, labels: Tensor, start: Tensor, layers: nn.ModuleList, rows: np.ndarray
) -> Tensor:
    inputs, scale = _take(images, rows), 2 * images.shape[1] ** 0.5
    logits = scale * (inputs @ start.T + layers[0](inputs) + layers[1](torch.ones(*rows.shape, 1)))
    return binary_cross_entropy_with_logits(logits, _take(labels, rows), reduction="none").sum(-1) / scale


def run(quick: bool) -> Iterator[Row]:
    n_pairs, n_patients = (1700, 500) if quick else (170_000, 50_000)
    arrays = synthetic_pairs(n_pairs, 768, n_patients)
    patient, names = arrays["patient_id"], tuple(map(str, range(14)))
    heads = [Head(nn.Linear(width, 512, bias=False), {}) for width in (768, 512)]
    features = torch.from_numpy(arrays["image"]), torch.from_numpy(arrays["text"][:, :512].copy())
    sides = (Side(lambda each=each: each, head) for each, head in zip(features, heads, strict=True))
    image, text = (SimpleNamespace(head=head) for head in heads)
    context = SimpleNamespace(
        train=Pairs(Records(patient, np.arange(n_pairs), arrays["labels"], names), *sides),
        checkpoint=SimpleNamespace(image=image, text=text, logit_scale=100.0),
        device=torch.device("cpu"),
    )
    negatives = torch.randn(256, 512)
    contrastive = ContrastiveHeads(context, negatives)
    yield _row(
        "dp-head", contrastive.layers, contrastive.losses, partial(_contrastive, context, negatives), patient
    )

    images, labels = normalize(features[0]), torch.from_numpy(arrays["labels"]).float()
    start = normalize(torch.randn(14, 768))
    findings = FindingsClassifier(images, Ball(torch.zeros(768), 1), start, labels, 1)
    layers = [findings.layer, findings.thresholds]
    yield _row(
        "dp-findings-head", layers, findings.losses, partial(_findings, images, labels, start), patient
    )


def _row(
    name: str, layers: list[nn.Linear], losses: Callable, padded_losses: Callable, patient: np.ndarray
) -> Row:
    ghost = GhostClipping(layers, padded_losses, patient)
    mechanism = Mechanism(noise_multiplier=8, sample_rate=RATE, steps=STEPS, delta=1e-6)
    batch = np.arange(0, len(ghost.sizes), 20)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        sums = clipped_sum(layers, losses, PatientRows(patient), batch, CLIP_NORM), ghost.clipped_sum(batch)
        theirs = seconds(ghost.steps, 3)
    ours = seconds(lambda: list(noisy_gradients(layers, losses, patient, mechanism, CLIP_NORM)), 3)
    mine, other = (torch.cat([each.flatten() for each in group]) for group in sums)
    error = float((mine - other).norm() / other.norm())
    if error > 1e-3:
        raise RuntimeError(f"The clipped sums of {name} differ by {error:.1e}.")
    records = len(patient) * RATE * STEPS
    return Row(
        f"DP training, `{name}`",
        f"{len(patient):,} pairs, {len(ghost.sizes):,} patients",
        f"{records / ours:,.0f} records/s",
        f"opacus ghost clipping: {records / theirs:,.0f} records/s; sums differ by {error:.0e}",
        "twice the rate",
        2 * ours <= theirs,
    )
