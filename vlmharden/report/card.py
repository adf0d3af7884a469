"""The privacy model card."""

import re

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from vlmharden.report import wording
from vlmharden.report.schema import Report


def render_card(report: Report) -> str:
    return f"---\n{_metadata(report).to_yaml()}\n---\n\n{render_body(report)}"


def render_body(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("vlmharden.report"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        finalize=_as_text,
    )
    environment.filters |= {"percent": wording.percent, "code": _Code}
    return environment.get_template("card.md").render(
        report=report,
        verdict=wording.verdict_line(report),
        checks=wording.check_rows(report),
        headline=wording.figure_rows(filter(wording.is_headline, report.measurements)),
        rest=wording.figure_rows(f for f in report.measurements if not wording.is_headline(f)),
    )


def _metadata(report: Report) -> ModelCardData:
    assert report.source is not None
    tags = ["vlmharden", f"vlmharden-{report.verdict}", *(["synthetic"] if report.synthetic else [])]
    return ModelCardData(
        library_name=report.source.library,
        pipeline_tag="zero-shot-image-classification",
        tags=tags,
        base_model=report.source.repo_id,
        base_model_relation="finetune" if report.source.repo_id else None,
        license=report.source.license.get("license"),
        license_name=report.source.license.get("license_name"),
        license_link=report.source.license.get("license_link"),
    )


class _Code(str):
    """Text for a fenced block, which must not be able to close the fence."""


def _as_text(value: object) -> str:
    """Names from users and plugins must not become markup, links or table cells."""
    if isinstance(value, _Code):
        return value.replace("```", "'''")
    text = " ".join(str(value).split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|#~$]|:(?=//)|(?<=www)\.", r"\\\g<0>", text)
