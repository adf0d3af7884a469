"""The `[prompts]` section: the public sentences that stand for each finding."""

from collections.abc import Sequence

from pydantic import Field, field_validator

from vlmharden.plugin import Options


def spoken(label: str) -> str:
    """A column's name as words."""
    return label.replace("_", " ").lower()


class Prompts(Options):
    """A finding's zero-shot score is the cosine to its positive prompt less that to its negative."""

    positive: str = "{label}"
    """`{label}` becomes the label's name in lower case."""
    negative: str = "no {label}"
    """May leave `{label}` out, to be the same for every finding."""

    findings: tuple[str, ...] | None = Field(None, min_length=1)
    """The findings that the release must keep. By default, the cohort's labels."""
    extra: tuple[str, ...] = ()
    """Further sentences that the release must keep apart. Each buys utility for some linkage."""

    @field_validator("positive")
    @classmethod
    def _names_the_label(cls, template: str) -> str:
        if "{label}" not in template:
            raise ValueError("must contain {label}")
        return template

    def declared(self, labels: Sequence[str]) -> list[str]:
        """The findings to keep, spelt as in `labels` where they are among them."""
        spelling = {spoken(label): label for label in labels}
        return list(
            {spoken(name): spelling.get(spoken(name), name) for name in self.findings or labels}.values()
        )

    def of(self, labels: Sequence[str]) -> tuple[list[str], list[str]]:
        """The positive and the negative prompt of each label."""
        positive, negative = (
            [template.replace("{label}", spoken(label)) for label in labels]
            for template in (self.positive, self.negative)
        )
        return positive, negative
