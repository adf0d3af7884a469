"""For open weights, where no head helps: a new text tower that has read only public sentences."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from vlmharden import Mitigated, Mitigation, MitigationContext, Options, Outline, spoken
from vlmharden_builtin.mitigations.findings import Contrasts, findings_head
from vlmharden_builtin.mitigations.sentences import public_sentences
from vlmharden_builtin.mitigations.student import Lesson, teach, token_table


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
    options: FindingsTowerOptions

    def check(self, outline: Outline) -> None:
        Contrasts.of(outline)

    def apply(self, context: MitigationContext) -> Mitigated:
        checkpoint, contrasts, options = context.checkpoint, Contrasts.of(context.outline), self.options
        old = checkpoint.text
        embeddings = old.head(context.text_features(contrasts.prompts).cpu())
        directions = contrasts.directions(embeddings)

        related, _ = context.outline.settings.prompts.of(self._related_words(context, contrasts))
        sentences = list(
            dict.fromkeys([*contrasts.prompts, *public_sentences(context.outline, 256), *related])
        )
        scores = (
            normalize(old.head(context.text_features(sentences).cpu())).double() @ normalize(directions).T
        )
        tokens = [each.ids for each in old.tokenize(sentences)]

        with (
            torch.random.fork_rng(devices=[]),
            context.progress.bar("Training a text tower", options.steps) as advance,
        ):
            torch.default_generator.manual_seed(context.outline.settings.run.seed)
            width = max(options.width, 16 * (len(directions) // 8 + 1))
            blank = checkpoint.family.blank_text(checkpoint, width=width, layers=options.layers)
            longest = len(old.tokenize(["a " * 4096])[0].ids)
            lesson = Lesson(tokens, scores.float(), len(contrasts.prompts), _frame(context), longest)
            reads = teach(blank, lesson, options.steps, advance)

        # The head is fitted to the tower as it will be stored, rounding included.
        installed = blank.install()
        head = findings_head(
            installed.text.head,
            contrasts,
            features=lambda texts: installed.text.backbone(
                [each.ids for each in installed.text.tokenize(texts)]
            ),
            sentences=sentences,
            reads=reads.double(),
            directions=directions,
            like=embeddings,
        )
        return Mitigated(installed.with_heads(text=head))

    def _related_words(self, context: MitigationContext, contrasts: Contrasts) -> list[str]:
        """Whole words whose tokens lie nearest to those of the findings' names."""
        tower = context.checkpoint.text
        vocabulary, table = tower.vocabulary(), token_table(tower.backbone).weight
        words = [i for i, word in enumerate(vocabulary[: len(table)]) if word.isalpha() and len(word) > 2]
        vectors = normalize(table[words] - table[words].mean(0))
        before, after = _frame(context)
        found: list[str] = []
        for tokens in tower.tokenize([spoken(name) for name in contrasts.findings]):
            own = normalize(table[tokens.ids[before : len(tokens.ids) - after]] - table[words].mean(0))
            closeness: Tensor = (vectors @ own.T).amax(1)
            nearest = closeness.topk(min(self.options.related_words, len(words))).indices
            found += [vocabulary[words[i]] for i in nearest]
        return found


def _frame(context: MitigationContext) -> tuple[int, int]:
    """How many special tokens come before and after a text."""
    first, second = (tokens.ids for tokens in context.checkpoint.text.tokenize(["a", "no"]))
    before, after = (
        next((i for i, (a, b) in enumerate(zip(first[::way], second[::way], strict=False)) if a != b), 0)
        for way in (1, -1)
    )
    return before, after
