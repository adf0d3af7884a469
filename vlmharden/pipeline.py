"""The verbs: pull, read the cohort, embed once, audit, mitigate, export, reload, audit, gate, card, push."""

from contextlib import nullcontext
from pathlib import Path
from typing import Unpack

from vlmharden.cohort.embeddings import load_embeddings
from vlmharden.errors import InputError
from vlmharden.hub.access import Access, Gate, show_notices
from vlmharden.hub.pull import fetch_model
from vlmharden.report.schema import Report
from vlmharden.stages.auditing import run_audits
from vlmharden.stages.hardening import check_mitigations
from vlmharden.stages.inputs import read_inputs, split_cohort
from vlmharden.stages.output import MODEL, staged
from vlmharden.stages.pushing import check_push, push_passed
from vlmharden.stages.reporting import audit_report, with_model, write_report
from vlmharden.stages.session import Choices, PathLike, Session
from vlmharden.stages.settling import settle_images
from vlmharden.stages.trials import Trials
from vlmharden.stages.views import Features, view_of_embeddings


def release(
    model: PathLike,
    cohort: PathLike,
    out: PathLike,
    *,
    revision: str | None = None,
    push_to: str | None = None,
    public: bool = False,
    gated: Gate | None = None,
    **choices: Unpack[Choices],
) -> Report:
    """Audit `model`, harden it, audit what would ship, and write the release to `out`, whatever the verdict.

    Only a release that passes is sent to `push_to`; `public` and `gated` are as for `push`.
    """
    session, access = Session(True, **choices), Access.asked(public, gated)
    check_push(session, model, push_to, access)
    inputs = read_inputs(session, Path(cohort), need_training=True)
    check_mitigations(session, inputs)
    if push_to is not None:
        show_notices(inputs.reading)

    with staged(Path(out)) as folder:
        source = fetch_model(str(model), revision)
        inputs = settle_images(session, inputs, source, need_training=True)
        outline = check_mitigations(session, inputs)  # Skipped images may have taken patients with them.
        trials = Trials(session, inputs, source)
        report = write_report(trials.run(session, outline, folder / MODEL), folder)

    if push_to is not None and report.verdict == "pass":
        push_passed(session, Path(out), push_to, access)
    return report


def audit(
    model: PathLike | None = None,
    cohort: PathLike | None = None,
    out: PathLike | None = None,
    *,
    embeddings: PathLike | None = None,
    revision: str | None = None,
    **choices: Unpack[Choices],
) -> Report:
    """Measure `model` on `cohort`, or a file of `embeddings`, and write the report to `out` if given."""
    session = Session(**choices)
    with nullcontext() if out is None else staged(Path(out)) as folder:
        if model is not None and cohort is not None and embeddings is None:
            report = _audit_model(session, str(model), revision, Path(cohort))
        elif embeddings is not None and not (model or cohort or revision or session.settings.run.external):
            report = _audit_embeddings(session, Path(embeddings))
        else:
            raise InputError("Give either MODEL with --cohort, or --embeddings with no model and no cohort.")
        return report if folder is None else write_report(report, folder)


def _audit_model(session: Session, model: str, revision: str | None, cohort: Path) -> Report:
    inputs = read_inputs(session, cohort, need_training=False)
    source = fetch_model(model, revision)
    inputs = settle_images(session, inputs, source, need_training=False)
    checkpoint = session.original(source.folder)
    features = Features(session, inputs, session.public_encoders(source))
    features.embed(checkpoint, inputs.audited)
    outcome = run_audits(session, features.view(checkpoint), "before", gated=False)
    return with_model(audit_report(session, inputs, outcome), inputs, source, checkpoint, features)


def _audit_embeddings(session: Session, path: Path) -> Report:
    cohort, image, text = load_embeddings(path, session.settings.cohort)
    inputs = split_cohort(session, cohort, need_training=False)
    outcome = run_audits(session, view_of_embeddings(session, inputs, image, text), "before", gated=False)
    return audit_report(session, inputs, outcome)
