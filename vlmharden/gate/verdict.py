"""Holds a release's figures against the owner's limits."""

from collections.abc import Iterator, Mapping, Sequence

from vlmharden.gate import rules
from vlmharden.gate.rules import Result
from vlmharden.gate.settings import GateSettings, Limit
from vlmharden.report.schema import TEST, Check, Privacy, Verdict


def judge(
    gate: GateSettings, results: Sequence[Result], studies: Mapping[str, int], privacy: Privacy
) -> list[Check]:
    """`studies` gives the size of the full pool of every cohort that had to be audited."""
    checks: list[Check] = []
    for cohort, n_studies in studies.items():
        own = [result for result in results if result.figure.cohort == cohort]
        checks += _linkage(gate, cohort, own, min(gate.pool, n_studies))
        if cohort == TEST:
            checks += _utility(gate, own)
        for limit in gate.limits:
            checks += _limit(f"{limit.audit} {limit.metric}", limit, cohort, own)
    return [*checks, *_privacy(gate, privacy)]


def verdict_of(checks: Sequence[Check], problems: Sequence[str]) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "fail" in outcomes:
        return "fail"
    return "pass" if outcomes == {"pass"} and not problems else "inconclusive"


def _linkage(gate: GateSettings, cohort: str, results: Sequence[Result], pool: int) -> Iterator[Check]:
    bounds = {"metric": "recall@1", "max": gate.max_recall, "min_reduction": gate.min_reduction}
    random = Limit.model_validate({"audit": "retrieval", "params": {"pool": pool}, **bounds})
    yield from _limit("Recall@1", random, cohort, results)
    if gate.hard_negatives:
        hard = Limit.model_validate({"audit": "hard-negatives", **bounds})
        yield from _limit("Recall@1 among hard negatives", hard, cohort, results)


def _utility(gate: GateSettings, results: Sequence[Result]) -> Iterator[Check]:
    for name, metric, loss in (
        ("Probe AUROC", "probe-auroc", gate.max_probe_loss),
        ("Zero-shot AUROC", "zero-shot-auroc", gate.max_zero_shot_loss),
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
            reason = f"the audit {limit.audit} did not measure it, with an interval, before and after"
            yield Check(name=name, cohort=cohort, kind="measured", outcome="inconclusive", reason=reason)


def _bounds(name: str, limit: Limit, before: Result, after: Result) -> Iterator[Check]:
    if limit.min_reduction is not None:
        check = rules.falls_by(name, before, after, limit.min_reduction)
        # With nothing to reduce, the owner's absolute limit stands in.
        if before.above_chance or limit.max is None or check.outcome == "fail":
            yield check
    if limit.max is not None:
        yield rules.at_most(name, after, limit.max)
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
