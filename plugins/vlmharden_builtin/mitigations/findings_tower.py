"""For open weights, where no head helps: a new text tower that has read only public sentences."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from vlmharden import Mitigated, Mitigation, MitigationContext, Options, Outline, spoken
from vlmharden_builtin.mitigations.findings import Contrasts, findings_head
from vlmharden_builtin.mitigations.sentences import public_sentences
from vlmharden_builtin.mitigations.student import Lesson, teach, token_table

_MARKED = 0.3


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

        lesson = self._lesson(context, contrasts, directions)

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

    def _lesson(self, context: MitigationContext, contrasts: Contrasts, directions: Tensor) -> Lesson:
        """The old tower scores public sentences, from -1 for a negative prompt to 1 for a positive one."""
        old, count = context.checkpoint.text, len(contrasts.prompts)
        sentences = list(dict.fromkeys([*contrasts.prompts, *public_sentences(context.outline, 256)]))
        words = list(dict.fromkeys(self._related_words(context, contrasts)))
        features = context.text_features([*sentences, *context.outline.settings.prompts.of(words)[0]])
        axes = 2 * directions / directions.square().sum(1, keepdim=True)
        scores = normalize(old.head(features.cpu())) @ axes.float().T

        # Faint scores say little of the findings and much of the wording, so they are dropped.
        usual = scores.median(0).values.clamp(max=0.5)
        marked = scores > usual + _MARKED * (1 - usual)
        kept = [i for i in range(len(scores)) if i < len(sentences) or marked[i].any()]
        tokens = [each.ids for each in old.tokenize([*sentences, *words])]
        longest = len(old.tokenize(["a " * 4096])[0].ids)
        mentions = torch.where(marked, scores, usual)[kept]
        return Lesson([tokens[i] for i in kept], mentions, scores[:count], _frame(context), longest)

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
            found += [vocabulary[words[i]].lower() for i in nearest]
        return found


def _frame(context: MitigationContext) -> tuple[int, int]:
    """How many special tokens come before and after a text."""
    first, second = (tokens.ids for tokens in context.checkpoint.text.tokenize(["a", "no"]))
    before, after = (
        next((i for i, (a, b) in enumerate(zip(first[::way], second[::way], strict=False)) if a != b), 0)
        for way in (1, -1)
    )
    return before, after
