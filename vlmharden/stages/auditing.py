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


@dataclass
class Outcome:
    figures: list[Figure] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    """The figures that have an interval."""
    not_run: list[Note] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(
            self.figures + other.figures,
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

        measured: list[tuple[str, Measurement]] = []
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
                memory=session.audit_memory[cohort],
            )
            try:
                measured += [(audit.name, measurement) for measurement in _measure(audit, context)]
            except NotApplicable as reason:
                outcome.not_run.append(Note(audit=audit.name, cohort=cohort, text=str(reason)))
            except VlmhardenError:
                raise
            except Exception as error:
                outcome.problems.append(f"{where}, the audit {audit.name} crashed: {_without_data(error)}.")
            outcome.notes += [Note(audit=audit.name, cohort=cohort, text=text) for text in notes]

        all_draws = iter(resample([m.evidence for _, m in measured if m.evidence], session.settings.run.seed))
        for name, measurement in measured:
            draws = next(all_draws) if measurement.evidence else None
            outcome.figures.append(figure := _figure(name, stage, cohort, measurement, draws))
            if draws and (evidence := measurement.evidence):
                outcome.results.append(Result(figure, draws, evidence.basis, evidence.bounds))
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
