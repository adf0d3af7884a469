"""The attackers' mathematics, against slow and obvious mathematics."""

from itertools import permutations

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import rankdata

from vlmharden import Cca, balance, principal_axes, standardise
from vlmharden.evaluate.matching import fusion_weights, reciprocal_rank
from vlmharden_builtin.audits.patient_sets import set_odds


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("masked", [False, True])
def test_balancing_is_the_textbook_iteration(masked):
    logits = noise(60, 40)
    allowed = (torch.arange(60)[:, None] % 4 == torch.arange(40) % 4) if masked else None
    plan = logits.double().exp() * (allowed if masked else 1)
    for _ in range(500):
        plan /= plan.sum(0)
        plan /= plan.sum(1, keepdim=True)
    assert torch.allclose(balance(logits, allowed).exp().double(), plan, atol=1e-4)


def test_balancing_demotes_hubs_and_survives_huge_scores():
    scores = 300 * (noise(200, 24) @ noise(200, 24).T + 12 * noise(200, seed=1))
    before, after = (
        (each.argmax(1) == torch.arange(200)).float().mean()
        for each in (scores, balance(4 * standardise(scores)))
    )
    assert after > before + 0.3
    assert not balance(scores).isnan().any()


def test_rounding_errors_of_constant_scores_are_not_magnified():
    assert not standardise(noise(50, 1) + noise(1, 40, seed=1) + 7).any()


def test_the_reciprocal_rank_counts_ties_as_halves():
    scores, truth = noise(30, 20).round(), torch.arange(30) % 20
    ranks = rankdata(-scores, axis=1)[np.arange(30), truth]
    assert reciprocal_rank(scores, truth) == pytest.approx(np.mean(1 / ranks))


@pytest.mark.parametrize("reports", [30, 300])
def test_fusion_is_a_softmax_regression_that_ignores_noise(reports):
    truth = torch.arange(900) % reports
    own = torch.nn.functional.one_hot(truth).float()
    scores = [gain * own + noise(900, reports, seed=i) for i, gain in enumerate((2, 1, 0))]
    stacked = torch.stack(scores, 2).double()

    def loss(weights):
        return float(torch.nn.functional.cross_entropy(stacked @ torch.tensor(weights), truth))

    slow, fast = minimize(loss, np.ones(3), method="Nelder-Mead").x, fusion_weights(scores, truth).numpy()
    assert fast / fast.max() == pytest.approx(slow / slow.max(), abs=0.08)


@pytest.mark.parametrize("shape", [(50, 20), (20, 50), (900, 850)])
def test_principal_axes_are_those_of_the_singular_values(shape):
    vectors = 3 + noise(*shape) * 0.9 ** torch.arange(shape[1])
    mean, variances, axes = principal_axes(vectors, 10)
    _, singular, slow = torch.linalg.svd((vectors - vectors.mean(0)).double(), full_matrices=False)
    assert torch.allclose(mean.float(), vectors.mean(0), atol=1e-5)
    assert torch.allclose(variances.double(), singular[:10] ** 2 / shape[0], rtol=0.01)
    assert (slow[:5] @ axes.double()).diagonal().abs().min() > 0.99


def test_cca_finds_the_canonical_correlations():
    images = noise(500, 6)
    reports = images[:, :4] @ noise(4, 5, seed=1) + noise(500, 5, seed=2)
    left, right = Cca.fit(images, reports, (1e-9, 1e-9)).project(images, reports)
    found = [np.corrcoef(a, b)[0, 1] for a, b in zip(left.T, right.T, strict=True)]
    bases = [torch.linalg.qr(each - each.mean(0)).Q for each in (images, reports)]
    assert found == pytest.approx(torch.linalg.svdvals(bases[0].T @ bases[1]).tolist(), abs=1e-3)


def test_the_odds_of_two_sets_bound_the_sum_over_all_pairings_and_follow_it():
    odds = 4 * noise(12, 3, 12, 3)
    pairings = torch.stack(
        [sum(odds[:, i, :, j] for i, j in enumerate(order)) for order in permutations(range(3))]
    )
    slow, fast = pairings.logsumexp(0), set_odds(odds)
    assert (fast >= slow - 1e-4).all()
    assert np.corrcoef(slow.flatten(), fast.flatten())[0, 1] > 0.9
