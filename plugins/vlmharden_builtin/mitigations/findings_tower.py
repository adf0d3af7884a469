"""For open weights, where no head helps: a new text tower that has read only public sentences."""

import torch
from pydantic import Field

from vlmharden import Mitigated, Mitigation, MitigationContext, Options, Outline
from vlmharden_builtin.mitigations.findings import Contrasts, findings_head
from vlmharden_builtin.mitigations.lesson import prepare_lesson
from vlmharden_builtin.mitigations.student import teach


class FindingsTowerOptions(Options):
    width: int = Field(64, ge=16, multiple_of=16)
    """The new tower's width, where the stock loader allows a choice."""
    layers: int = Field(2, ge=1, le=12)
    """Its depth."""
    steps: int = Field(600, ge=1)
    """The number of training updates."""
    related_words: int = Field(40, ge=0, le=1000)
    """How many words of the tokenizer's vocabulary, nearest to each finding's name, it also learns."""


class FindingsTower(Mitigation):
    """Replaces the text tower by a small one that gives the same findings vectors, and knows no report."""

    name = "findings-tower"
    privacy = "public"
    gives_up = (
        "The original text model is gone. Its small replacement knows the declared findings, "
        "but no free text and no other finding."
    )
    options: FindingsTowerOptions

    def check(self, outline: Outline) -> None:
        Contrasts.of(outline)

    def apply(self, context: MitigationContext) -> Mitigated:
        checkpoint, contrasts, options = context.checkpoint, Contrasts.of(context.outline), self.options
        old = checkpoint.text
        embeddings = old.head(context.text_features(contrasts.prompts).cpu())
        directions = contrasts.directions(embeddings)

        lesson = prepare_lesson(context, contrasts, directions, options.related_words)

        bar = context.progress.bar("Training a text tower", options.steps)
        with torch.random.fork_rng(devices=[]), bar as advance:
            torch.default_generator.manual_seed(context.outline.settings.run.seed)
            width = max(options.width, 16 * (len(directions) // 4 + 1))
            blank = checkpoint.family.blank_text(checkpoint, width=width, layers=options.layers)
            reads = teach(blank, lesson, options.steps, advance).double()

        # The head is fitted to the tower as it will be stored, rounding included.
        installed = blank.install()
        new = installed.text
        prompts = new.head.before(new.backbone(lesson.tokens[: len(contrasts.prompts)])).double()
        head = findings_head(
            new.head, contrasts, prompts=prompts, reads=reads, directions=directions, like=embeddings
        )
        return Mitigated(installed.with_heads(text=head))
