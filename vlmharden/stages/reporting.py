"""Gathers a run into its report, and writes the report's files."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path, PurePath
from typing import Any, get_args

from vlmharden.checkpoint.checkpoint import Checkpoint
from vlmharden.gate.threats import summarise
from vlmharden.gate.verdict import judge, verdict_of
from vlmharden.hub import manifest
from vlmharden.hub.files import sha256
from vlmharden.hub.pull import Source
from vlmharden.report.card import render_card
from vlmharden.report.page import render_page
from vlmharden.report.schema import Counts, Privacy, Report, SourceModel, Threat
from vlmharden.settings import CORE_SECTIONS
from vlmharden.stages import output
from vlmharden.stages.auditing import Outcome
from vlmharden.stages.inputs import Inputs
from vlmharden.stages.session import Session
from vlmharden.stages.views import Features

_LIBRARIES = ("vlmharden", "torch", "transformers", "opacus", "numpy", "scikit-learn", "pillow")


def audit_report(session: Session, inputs: Inputs, outcome: Outcome) -> Report:
    return Report(
        verdict=None,
        linkage={
            part.name: summarise(
                outcome.figures, part.name, min(session.settings.gate.pool, part.records.n_studies)
            )
            for part in inputs.audited
        },
        synthetic=session.synthetic,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        measurements=outcome.figures,
        checks=[],
        problems=outcome.problems,
        not_run=outcome.not_run,
        notes=outcome.notes,
        privacy=None,
        mitigations=[],
        source=None,
        cohorts={
            name: Counts(
                images=len(part.records),
                studies=part.records.n_studies,
                patients=part.records.n_patients,
                labels=list(part.records.label_names),
            )
            for name, part in inputs.parts.items()
        },
        reading=inputs.reading,
        files={},
        settings=_settings(session, [*CORE_SECTIONS, *(audit.name for audit in session.audits)]),
        versions={library: version(library) for library in _LIBRARIES},
    )


def with_model(
    report: Report, inputs: Inputs, source: Source, checkpoint: Checkpoint, features: Features
) -> Report:
    cohorts = dict(report.cohorts)
    for part in inputs.audited:
        truncated = float(features.texts(checkpoint.text, part).loss.mean())
        cohorts[part.name] = cohorts[part.name].model_copy(update={"truncated_texts": truncated})
    model = SourceModel(
        repo_id=source.repo_id,
        commit=source.commit,
        public=source.public,
        family=checkpoint.family.name,
        license=source.license,
        library=checkpoint.library,
        loading_code=checkpoint.loading_code,
    )
    problems = [*features.problems(checkpoint), *report.problems]
    return report.model_copy(update={"source": model, "cohorts": cohorts, "problems": problems})


def with_verdict(
    report: Report, session: Session, inputs: Inputs, outcome: Outcome, privacy: Privacy
) -> Report:
    studies = {part.name: part.records.n_studies for part in inputs.audited}
    gate = session.settings.gate
    controls = [mitigation.name for mitigation in session.mitigations if mitigation.control]
    checks = judge(gate, outcome.results, studies, privacy, controls)
    verdicts = {threat: verdict_of(checks, report.problems, threat) for threat in get_args(Threat)}
    names = [mitigation.name for mitigation in session.mitigations]
    return report.model_copy(
        update={
            "verdict": verdicts[gate.threat],
            "threat": gate.threat,
            "verdicts": verdicts,
            "checks": checks,
            "privacy": privacy,
            "mitigations": names,
            "settings": report.settings | _settings(session, names),
        }
    )


def write_report(report: Report, folder: Path) -> Report:
    """Writes the report into `folder` and, with the card, into its model folder if it has one."""
    model = folder / output.MODEL
    if model.is_dir():
        report = report.model_copy(
            update={"files": {path.name: sha256(path) for path in sorted(model.iterdir())}}
        )
        return manifest.write_sealed(report, folder, card=render_card(report), page=render_page(report))
    (folder / output.PAGE).write_text(render_page(report), "utf-8")
    (folder / output.REPORT).write_text(report.model_dump_json(indent=1), "utf-8")
    return report


def _settings(session: Session, sections: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {name: _without_paths(session.settings.section(name).model_dump()) for name in sections}


def _without_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_paths(item) for item in value]
    # Unlike Path.exists, this does not raise on a long sentence.
    local = isinstance(value, str) and os.sep in value and os.path.exists(os.path.expanduser(value))  # noqa: PTH110, PTH111
    return "(a local path)" if local or isinstance(value, PurePath) else value
