"""The report as one self-contained, printable page."""

from vlmharden.report.schema import Report
from vlmharden.report.story import story, templates


def render_page(report: Report) -> str:
    return templates().get_template("page.html").render(story(report))
