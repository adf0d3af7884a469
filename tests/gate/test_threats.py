"""Which figures decide which verdict."""

import numpy as np
import pytest

from vlmharden import Measurement
from vlmharden.gate.rules import Result
from vlmharden.gate.settings import GateSettings
from vlmharden.gate.verdict import judge, verdict_of
from vlmharden.measure.resampling import resample
from vlmharden.report.schema import Privacy
from vlmharden.stages.auditing import _figure

ATTACKERS = {
    "cosine": ("retrieval", {}),
    "realign": ("realign", {}),
    "outputs": ("refit", {"input": "outputs", "known": 1000}),
    "few held-out": ("refit", {"input": "outputs", "known": 66, "pairs": "held-out"}),
    "held-out": ("refit", {"input": "outputs", "known": 300, "pairs": "held-out"}),
    "backbones": ("refit", {"input": "backbones", "known": 1000}),
    "outside": ("refit", {"input": "outside", "known": 1000}),
}
SOUND = {
    "cosine": (0.3, 0.05),
    "realign": (0.8, 0.1),
    "outputs": (0.6, 0.3),
    "backbones": (0.7, 0.1),
    "outside": (0.3, 0.3),
}
PRIVACY = Privacy(epsilon=0.3, delta=1e-6, mechanisms=[], composed=None, accountant="", randomness="")
LINKAGE_ONLY = {
    "hard_negatives": False,
    "max_probe_loss": False,
    "max_zero_shot_loss": False,
    "max_text_loss": False,
}


def verdicts(rates, luck=lambda: np.arange(1000) / 1000, cohorts=("test",), **limits):
    results = []
    for name, by_stage in rates.items():
        audit, params = ATTACKERS[name]
        for stage, rate in zip(("before", "after"), by_stage or (), strict=False):
            hits = luck() < rate
            measured = Measurement.rate(
                "recall@1", hits, np.arange(len(hits)), params={"pool": 1000, **params}, chance=0.001
            )
            (draws,) = resample([measured.evidence], 0)
            results.append(Result(_figure(audit, stage, "test", measured, draws), draws))
    checks = judge(GateSettings(**LINKAGE_ONLY, **limits), results, dict.fromkeys(cohorts, 1000), PRIVACY)
    return verdict_of(checks, [], "outputs"), verdict_of(checks, [], "weights")


@pytest.mark.parametrize(
    ("change", "limits", "expected"),
    [
        ({}, {}, ("pass", "pass")),
        ({"cosine": (0.3, 0.3)}, {}, ("pass", "pass")),
        ({"realign": (0.8, 0.6)}, {}, ("fail", "fail")),
        ({"outputs": (0.6, 0.6)}, {}, ("fail", "fail")),
        ({"held-out": (0.6, 0.6)}, {}, ("fail", "fail")),
        ({"held-out": (0.6, 0.1)}, {}, ("pass", "pass")),
        ({"few held-out": (0.1, 0.1)}, {}, ("inconclusive", "inconclusive")),
        ({"outputs": None}, {}, ("inconclusive", "inconclusive")),
        ({"realign": (0.8,)}, {}, ("inconclusive", "inconclusive")),
        ({}, {"max_recall": 0.2}, ("fail", "fail")),
        ({"backbones": (0.7, 0.7)}, {}, ("pass", "fail")),
        ({"backbones": (0.7, 0.7)}, {"max_weights_recall": 0.8}, ("pass", "pass")),
        ({"backbones": (0.7, 0.7)}, {"max_weights_recall": 0.6}, ("pass", "fail")),
        ({"outside": None}, {}, ("pass", "inconclusive")),
    ],
)
def test_each_attacker_after_is_held_against_the_best_before(change, limits, expected):
    assert verdicts({**SOUND, **change}, **limits) == expected


@pytest.mark.parametrize(
    ("limit", "expected"), [(None, "inconclusive"), (0.05, "pass"), (0.002, "inconclusive")]
)
def test_at_chance_only_an_absolute_limit_gives_a_pass(limit, expected):
    assert verdicts(dict.fromkeys(SOUND, (0.001, 0.001)), max_recall=limit)[0] == expected


def test_an_external_cohort_that_was_not_measured_gives_no_pass():
    assert verdicts(SOUND, cohorts=("test", "other"))[0] == "inconclusive"


@pytest.mark.parametrize("rate", [0.05, 0.5])
def test_choosing_the_best_before_does_not_let_a_near_miss_through(rate):
    """The worst case: three equal attackers before, with independent luck, and only one left after."""
    rng = np.random.default_rng(0)
    rates = {"cosine": (rate, 0), "realign": (rate, 0), "outputs": (rate, 0.001 + 0.501 * (rate - 0.001))}
    assert np.mean([verdicts(rates, lambda: rng.random(300))[0] == "pass" for _ in range(300)]) <= 0.05
