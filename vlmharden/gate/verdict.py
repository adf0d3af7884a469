"""Holds a release's figures against the owner's limits."""

from collections.abc import Iterator, Mapping, Sequence

from vlmharden.gate import linkage, rules
from vlmharden.gate.rules import Result
from vlmharden.gate.settings import GateSettings, Limit
from vlmharden.report.schema import TEST, Check, Privacy, Threat, Verdict


def judge(
    gate: GateSettings,
    results: Sequence[Result],
    studies: Mapping[str, int],
    privacy: Privacy,
    controls: Sequence[str] = (),
) -> list[Check]:
    """`studies` gives the size of the full pool of every cohort that had to be audited."""
    checks: list[Check] = []
    for cohort, n_studies in studies.items():
        own = [result for result in results if result.figure.cohort == cohort]
        pools = [min(gate.pool, n_studies), *([None] if gate.hard_negatives else [])]
        checks += [check for pool in pools for check in linkage.on_outputs(gate, cohort, own, pool)]
        if cohort == TEST:
            checks += _utility(gate, own)
        for limit in gate.limits:
            checks += _limit(f"{limit.audit} {limit.metric}", limit, cohort, own)
        weights = (check for pool in pools for check in linkage.on_weights(gate, cohort, own, pool))
        checks += [check.model_copy(update={"threat": "weights"}) for check in weights]
    checks += _privacy(gate, privacy)
    reason = "a control is for comparison only"
    return checks + [Check(name=name, kind="control", outcome="fail", reason=reason) for name in controls]


def verdict_of(checks: Sequence[Check], problems: Sequence[str], threat: Threat) -> Verdict:
    """Whoever has the weights has the outputs too."""
    outcomes = {check.outcome for check in checks if threat == "weights" or check.threat == "outputs"}
    if "fail" in outcomes:
        return "fail"
    return "pass" if outcomes == {"pass"} and not problems else "inconclusive"


def _utility(gate: GateSettings, results: Sequence[Result]) -> Iterator[Check]:
    for name, metric, loss in (
        ("Probe AUROC", "probe-auroc", gate.max_probe_loss),
        ("Zero-shot AUROC", "zero-shot-auroc", gate.max_zero_shot_loss),
        ("Text AUROC", "text-auroc", gate.max_text_loss),
    ):
        if loss is not None:
            yield from _limit(name, Limit(audit="utility", metric=metric, max_loss=loss), TEST, results)


def _limit(title: str, limit: Limit, cohort: str, results: Sequence[Result]) -> Iterator[Check]:
    named = [r for r in results if (r.figure.audit, r.figure.metric) == (limit.audit, limit.metric)]
    exact = [r for r in named if r.figure.params == limit.params]
    selected = exact or [r for r in named if limit.params.items() <= r.figure.params.items()]
    # Going by both stages catches a figure that vanished after the mitigation.
    every = {tuple(sorted(r.figure.params.items())): r.figure.params for r in selected} or {(): limit.params}
    for params in every.values():
        name = ", ".join([title, *(f"{key} {value}" for key, value in params.items())])
        stages = {r.figure.stage: r for r in selected if r.figure.params == params}
        if len(stages) == 2:
            yield from _bounds(name, limit, stages["before"], stages["after"])
        else:
            yield rules.unmeasured(name, cohort, limit.audit)


def _bounds(name: str, limit: Limit, before: Result, after: Result) -> Iterator[Check]:
    least, greatest = after.bounds
    if max(limit.max or 0, limit.max_loss or 0) >= greatest or (limit.min is not None and limit.min <= least):
        reason = "the limit could never be broken; give it as a fraction, such as 0.01 for 1%"
        yield Check(
            name=name, cohort=after.figure.cohort, kind="measured", outcome="inconclusive", reason=reason
        )
        return
    yield from rules.reduced_or_under(name, before, after, limit.min_reduction, limit.max)
    if limit.min is not None:
        yield rules.at_least(name, after, limit.min)
    if limit.max_loss is not None:
        yield rules.loses_at_most(name, before, after, limit.max_loss)


def _privacy(gate: GateSettings, privacy: Privacy) -> Iterator[Check]:
    for name, value, limit in (
        ("Epsilon", privacy.epsilon, gate.max_epsilon),
        ("Delta", privacy.delta, gate.max_delta),
    ):
        yield Check(
            name=name,
            kind="budget",
            limit=limit,
            value=value,
            outcome="pass" if value is not None and value <= limit else "fail",
            reason="a mitigation used patient data without differential privacy" if value is None else None,
        )
