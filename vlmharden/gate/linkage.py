"""The limits on linkage, under each threat."""

from collections.abc import Iterator, Sequence

from vlmharden.gate import rules
from vlmharden.gate.rules import Result
from vlmharden.gate.settings import GateSettings
from vlmharden.gate.threats import ON_BACKBONES, ON_OUTPUTS, WITH_OUTSIDE_ENCODER, Attacker
from vlmharden.report.schema import Check, Stage


def on_outputs(
    gate: GateSettings, cohort: str, results: Sequence[Result], pool: int | None
) -> Iterator[Check]:
    """Every attacker after, against the best of them before. A `pool` of None means hard negatives."""
    befores = [result for attacker in ON_OUTPUTS for result in _made(attacker, results, "before", pool)]
    for attacker in ON_OUTPUTS:
        afters = _made(attacker, results, "after", pool)
        if not (afters and _made(attacker, results, "before", pool)):
            audit = attacker.audit if pool else attacker.hard_audit or attacker.audit
            yield rules.unmeasured(_name(attacker, pool), cohort, audit)
            continue
        yield from _too_weak(gate, attacker, pool, afters)
        best = max(befores, key=lambda result: result.figure.value)
        for after in afters:
            name = _name(attacker, pool, after)
            yield from rules.reduced_or_under(name, best, after, gate.min_reduction, gate.max_recall)


def on_weights(
    gate: GateSettings, cohort: str, results: Sequence[Result], pool: int | None
) -> Iterator[Check]:
    """The shipped text tower adds nothing to what anyone can bring, or the owner's absolute limit holds."""
    refits = _made(ON_BACKBONES, results, "after", pool)
    outside = max(
        _made(WITH_OUTSIDE_ENCODER, results, "after", pool), key=lambda r: r.figure.value, default=None
    )
    if not (refits and outside):
        yield rules.unmeasured(_name(ON_BACKBONES, pool), cohort, ON_BACKBONES.audit)
        return
    yield from _too_weak(gate, ON_BACKBONES, pool, refits)
    for refit in refits:
        name = _name(ON_BACKBONES, pool, refit)
        ways = [rules.gains_nothing(name, outside, refit)]
        if gate.max_weights_recall is not None:
            ways.append(rules.at_most(name, refit, gate.max_weights_recall))
        yield min(ways, key=lambda check: ("pass", "inconclusive", "fail").index(check.outcome))


def _too_weak(
    gate: GateSettings, attacker: Attacker, pool: int | None, results: Sequence[Result]
) -> Iterator[Check]:
    """Held-out pairs are used where training pairs mislead, so they must be enough on their own."""
    for pairs, least, remedy in (
        (None, gate.min_known, "add training studies"),
        ("held-out", gate.min_known // 2, "hold out more patients"),
    ):
        params = [result.figure.params for result in results if result.figure.params.get("pairs") == pairs]
        known = max((int(each["known"]) for each in params if "known" in each), default=least)
        if known < least:
            reason = (
                f"the attacker knew only {known:,} {pairs or 'training'} pairs, and gate.min_known asks for "
                f"{least:,}: {remedy}, or raise refit.known"
            )
            name, cohort = _name(attacker, pool), results[0].figure.cohort
            yield Check(name=name, cohort=cohort, kind="measured", outcome="inconclusive", reason=reason)


def _made(attacker: Attacker, results: Sequence[Result], stage: Stage, pool: int | None) -> list[Result]:
    return [
        result for result in results if result.figure.stage == stage and attacker.made(result.figure, pool)
    ]


def _name(attacker: Attacker, pool: int | None, result: Result | None = None) -> str:
    params = result.figure.params if result else {}
    pairs = f" with {params['known']:,} {params.get('pairs', 'training')} pairs" if "known" in params else ""
    where = "among hard negatives" if pool is None else f"pool of {pool:,}"
    return f"Recall@1, {attacker.title}{pairs}, {where}"
