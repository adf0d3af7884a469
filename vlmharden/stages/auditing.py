"""Runs the audits on one view, and turns their measurements into figures with intervals."""

import math
import traceback
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from vlmharden.errors import NotApplicable, PluginError, VlmhardenError
from vlmharden.gate.rules import Result
from vlmharden.measure.audit import Audit, AuditContext
from vlmharden.measure.measurement import Measurement
from vlmharden.measure.resampling import Draws, resample
from vlmharden.measure.soundness import collapsed_embeddings, unusable_embeddings
from vlmharden.report.schema import TEST, Figure, Note, Stage
from vlmharden.stages.inputs import TRAIN
from vlmharden.stages.session import Session
from vlmharden.stages.views import View

_NO_DRAWS = Draws(np.full(1, np.nan), np.full(1, np.nan))


@dataclass
class Outcome:
    results: list[Result] = field(default_factory=list)
    not_run: list[Note] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @property
    def figures(self) -> list[Figure]:
        return [result.figure for result in self.results]

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.results + other.results,
            list(dict.fromkeys(self.not_run + other.not_run)),
            list(dict.fromkeys(self.notes + other.notes)),
            self.problems + other.problems,
        )


def run_audits(session: Session, view: View, stage: Stage, *, gated: bool) -> Outcome:
    outcome = Outcome()
    for cohort, pairs in view.pairs.items():
        if cohort == TRAIN:
            continue
        where = f"In the {cohort} cohort{f' {stage} hardening' if gated else ''}"
        faults = list(unusable_embeddings(pairs))
        outcome.problems += [f"{where}, {fault}." for fault in faults or collapsed_embeddings(pairs)]
        if faults:
            continue

        measured: list[tuple[Audit, Measurement]] = []
        for audit in session.audits:
            session.progress.say(f"Auditing {cohort}{f' {stage} hardening' if gated else ''}: {audit.name}")
            notes: list[str] = []
            context = AuditContext(
                test=pairs,
                external=cohort != TEST,
                training=view.pairs.get(TRAIN),
                text_encoder=view.text_encoder,
                settings=session.settings,
                gated=gated,
                note=notes.append,
                public_text=view.public_text,
                attackers=session.attackers,
                memory=session.audit_memory[cohort],
            )
            try:
                measured += [(audit, measurement) for measurement in _measure(audit, context)]
            except NotApplicable as reason:
                outcome.not_run.append(Note(audit=audit.name, cohort=cohort, text=str(reason)))
            except VlmhardenError:
                raise
            except Exception as error:
                outcome.problems.append(f"{where}, the audit {audit.name} crashed: {_without_data(error)}.")
            outcome.notes += [Note(audit=audit.name, cohort=cohort, text=text) for text in notes]

        all_draws = iter(resample([m.evidence for _, m in measured if m.evidence], session.settings.run.seed))
        for audit, measurement in measured:
            evidence = measurement.evidence
            draws = next(all_draws) if evidence else None
            # The world with no release is the same at both stages, and is recorded at the first.
            floor = audit.attacks and measurement.params.get("input") == "public"
            if not (floor and stage == "after"):
                figure = _figure(audit.name, "no_release" if floor else stage, cohort, measurement, draws)
                known = (draws, evidence.basis, evidence.bounds) if draws and evidence else (_NO_DRAWS,)
                outcome.results.append(Result(figure, *known))
    return outcome


def _measure(audit: Audit, context: AuditContext) -> list[Measurement]:
    measurements = list(audit.run(context))
    seen = set()
    for each in measurements:
        if not isinstance(each, Measurement):
            raise PluginError(f"The audit {audit.name} returned a {type(each).__name__}, not a Measurement.")
        numbers = (each.value, each.chance, each.ties_as_hits, *each.params.values(), *each.details.values())
        if not all(math.isfinite(number) for number in numbers if isinstance(number, float | np.floating)):
            raise PluginError(f"The audit {audit.name} returned NaN or infinity for {each.metric}.")
        if (key := (each.metric, frozenset(each.params.items()))) in seen:
            raise PluginError(f"The audit {audit.name} returned {each.metric} twice with the same params.")
        seen.add(key)
    if not measurements:
        raise NotApplicable("it had nothing to measure")
    return measurements


def _figure(audit: str, stage: Stage, cohort: str, measurement: Measurement, draws: Draws | None) -> Figure:
    interval = {}
    if draws and (evidence := measurement.evidence):
        low, high = np.clip(draws.interval(), *evidence.bounds)
        interval = {
            "low": min(low, measurement.value),
            "high": max(high, measurement.value),
            "queries": round(evidence.counts.sum()),
            "patients": np.count_nonzero(evidence.counts),
        }
    return Figure(
        audit=audit,
        stage=stage,
        cohort=cohort,
        metric=measurement.metric,
        params=dict(measurement.params),
        value=measurement.value,
        chance=measurement.chance,
        ties_as_hits=measurement.ties_as_hits,
        details=dict(measurement.details),
        **interval,
    )


def _without_data(error: Exception) -> str:
    """An exception's message may quote a report, so only its type and place are told."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}"
