"""Gathers a run into its report, and writes the report's files."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from vlmharden.checkpoint.checkpoint import Checkpoint, Family
from vlmharden.gate.levels import summarise
from vlmharden.gate.verdict import judge, verdict_of
from vlmharden.hub import manifest
from vlmharden.hub.files import sha256
from vlmharden.report.page import render_page
from vlmharden.report.schema import Counts, Privacy, Report, SourceModel, Threat
from vlmharden.settings import CORE_SECTIONS
from vlmharden.stages import output
from vlmharden.stages.auditing import Outcome
from vlmharden.stages.inputs import Inputs
from vlmharden.stages.provenance import second_sources, used_encoder, used_plugins, used_settings
from vlmharden.stages.session import Session
from vlmharden.stages.views import Features

if TYPE_CHECKING:
    from vlmharden.hub.pull import Source

_LIBRARIES = ("vlmharden", "torch", "transformers", "opacus", "numpy", "scikit-learn", "pillow")


def audit_report(session: Session, inputs: Inputs, outcome: Outcome) -> Report:
    read_by = {notes["format"] for notes in inputs.reading.values()}
    formats = [name for name in session.registry.classes if name in read_by]
    # Embeddings are read by no format and have no family. Otherwise `with_model` keeps the one that loaded.
    families = session.registry.names(Family) if formats else []
    used = [*formats, *families, *(audit.name for audit in session.audits)]
    cohorts = {
        name: Counts(
            images=len(part.records),
            studies=part.records.n_studies,
            patients=part.records.n_patients,
            labels=list(part.records.label_names),
        )
        for name, part in inputs.parts.items()
    }
    return Report(
        verdict=None,
        linkage={
            part.name: summarise(
                [f for f in outcome.figures if f.cohort == part.name],
                cohorts[part.name],
                session.settings.gate,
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
        cohorts=cohorts,
        reading=inputs.reading,
        files={},
        settings=used_settings(session, [*CORE_SECTIONS, *used]),
        plugins=used_plugins(session, used),
        versions={library: version(library) for library in _LIBRARIES},
    )


def with_model(
    report: Report, inputs: Inputs, source: "Source", checkpoint: Checkpoint, features: Features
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
        companions=second_sources(source, checkpoint.family),
    )
    unused = {plugin.name for plugin in report.plugins if plugin.kind == "family"} - {model.family}
    return report.model_copy(
        update={
            "source": model,
            "public_encoders": [used_encoder(each) for each in features.public],
            "cohorts": cohorts,
            "problems": [*features.problems(checkpoint), *report.problems],
            "plugins": [plugin for plugin in report.plugins if plugin.name not in unused],
            "settings": {name: values for name, values in report.settings.items() if name not in unused},
        }
    )


def with_verdict(
    report: Report, session: Session, inputs: Inputs, outcome: Outcome, privacy: Privacy
) -> Report:
    cohorts = {part.name: report.cohorts[part.name] for part in inputs.audited}
    gate = session.settings.gate
    controls = [mitigation.name for mitigation in session.mitigations if mitigation.control]
    checks = judge(gate, outcome.results, cohorts, privacy, controls)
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
            "settings": report.settings | used_settings(session, names),
            "plugins": report.plugins + used_plugins(session, names),
        }
    )


def write_report(report: Report, folder: Path) -> Report:
    """Writes the report into `folder` and, with the card, into its model folder if it has one."""
    model = folder / output.MODEL
    if model.is_dir():
        from vlmharden.report.card import render_card  # An audit has no card, and is spared its imports.

        report = report.model_copy(
            update={"files": {path.name: sha256(path) for path in sorted(model.iterdir())}}
        )
        return manifest.write_sealed(report, folder, card=render_card(report), page=render_page(report))
    (folder / output.PAGE).write_text(render_page(report), "utf-8")
    (folder / output.REPORT).write_text(report.model_dump_json(indent=1), "utf-8")
    return report
