"""Public text: sentences made from the names of the findings and fixed words, never from a report."""

import random
from collections.abc import Sequence

from vlmharden import CHEXPERT_FINDINGS, Outline, spoken

_DEGREES = ("", "", "mild", "moderate", "severe", "small", "large", "new", "stable", "possible")
_PLACES = (
    "",
    "",
    "on the left",
    "on the right",
    "on both sides",
    "at the base",
    "at the top",
    "in the middle",
)
_PRESENT = ("{}", "there is {}", "{} is seen", "{} is present", "the image shows {}")
_ABSENT = ("no {}", "there is no {}", "no evidence of {}", "{} is not seen", "without {}")


def public_sentences(outline: Outline, count: int) -> list[str]:
    """The prompts, then templated reports. Always the same ones, so that their features stay cached."""
    names = outline.settings.prompts.declared(outline.label_names) or CHEXPERT_FINDINGS
    positive, negative = outline.settings.prompts.of(names)
    generator = random.Random(0)
    reports = [_report([spoken(name) for name in names], generator) for _ in range(count)]
    return list(dict.fromkeys([*positive, *negative, *reports]))[:count]


def _report(findings: Sequence[str], generator: random.Random) -> str:
    sentences = []
    for finding in generator.sample(findings, min(generator.randint(1, 3), len(findings))):
        if generator.random() < 0.7:
            phrase = f"{generator.choice(_DEGREES)} {finding} {generator.choice(_PLACES)}".strip()
            sentences.append(generator.choice(_PRESENT).format(phrase))
        else:
            sentences.append(generator.choice(_ABSENT).format(finding))
    return " ".join(f"{sentence.capitalize()}." for sentence in sentences)
