"""The card's text as one self-contained page."""

from jinja2 import Environment, PackageLoader
from markdown_it import MarkdownIt

from vlmharden.report.card import render_body
from vlmharden.report.schema import Report


def render_page(report: Report) -> str:
    body = MarkdownIt("js-default").render(render_body(report))
    return Environment(loader=PackageLoader("vlmharden.report")).get_template("page.html").render(body=body)
