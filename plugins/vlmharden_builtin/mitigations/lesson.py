"""What a new text tower learns from: public sentences and words, scored by the old one."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vlmharden import MitigationContext, TextTower, spoken
from vlmharden_builtin.mitigations.findings import Contrasts
from vlmharden_builtin.mitigations.sentences import public_sentences

_COMPANIES = 3
_MARKED = 0.3
"""The share of the way from a usual score to a positive prompt's. Fainter scores tell of wording only."""


@dataclass(frozen=True, eq=False)
class Lesson:
    """Scores run from about -1 for a finding's negative prompt to 1 for its positive one."""

    tokens: list[list[int]]
    mentions: Tensor
    """Sentences x findings: the scores that a sentence gives a text that contains it."""
    prompts: Tensor
    """The first sentences are the prompts. These are their scores when they stand alone."""
    frame: tuple[int, int]
    """How many special tokens come before and after a text."""
    longest: int


def prepare_lesson(
    context: MitigationContext, contrasts: Contrasts, directions: Tensor, n_words: int
) -> Lesson:
    old, prompts = context.checkpoint.text, context.outline.settings.prompts
    axes = (2 * directions / directions.square().sum(1, keepdim=True)).float()

    def score(texts: Sequence[str]) -> Tensor:
        return normalize(old.head(context.text_features(texts).cpu())) @ axes.T

    sentences = list(dict.fromkeys([*contrasts.prompts, *public_sentences(context.outline, 256)]))
    words = _related_words(old, contrasts.findings, n_words)
    scores = score([*sentences, *prompts.of(words)[0]])
    usual = scores.median(0).values.clamp(max=0.5)
    rise = (scores - usual) / (1 - usual)
    marked = rise > _MARKED
    # A lone word may score high by accident, so it must also do so beside the findings it suggests least.
    findings = contrasts.findings
    alone = score(prompts.of(findings)[0])
    for company in rise[:, : len(findings)].argsort(1).T[: min(_COMPANIES, len(findings) - 1)]:
        if rows := [i for i in range(len(sentences), len(scores)) if marked[i].any()]:
            pairs = [f"{findings[company[i]]} and {words[i - len(sentences)]}" for i in rows]
            marked[rows] &= (score(prompts.of(pairs)[0]) - alone[company[rows]]) / (1 - usual) > _MARKED

    kept = [i for i in range(len(scores)) if i < len(sentences) or marked[i].any()]
    tokens = [each.ids for each in old.tokenize([*sentences, *words])]
    return Lesson(
        tokens=[tokens[i] for i in kept],
        mentions=torch.where(marked, scores, usual)[kept],
        prompts=scores[: len(contrasts.prompts)],
        frame=_frame(old),
        longest=len(old.tokenize(["a " * 4096])[0].ids),
    )


def token_table(backbone: nn.Module) -> nn.Embedding:
    tables = [module for module in backbone.modules() if isinstance(module, nn.Embedding)]
    return max(tables, key=lambda table: table.num_embeddings)


def _related_words(tower: TextTower, findings: Sequence[str], count: int) -> list[str]:
    """Whole words whose tokens lie nearest to those of the findings' names."""
    vocabulary, table = tower.vocabulary(), token_table(tower.backbone).weight
    words = [i for i, word in enumerate(vocabulary[: len(table)]) if word.isalpha() and len(word) > 2]
    if not words:
        return []
    centre = table[words].mean(0)
    vectors = normalize(table[words] - centre)
    before, after = _frame(tower)
    found: list[str] = []
    for tokens in tower.tokenize([spoken(name) for name in findings]):
        own = normalize(table[tokens.ids[before : len(tokens.ids) - after]] - centre)
        nearest = (vectors @ own.T).amax(1).topk(min(count, len(words))).indices
        found += [vocabulary[words[i]].lower() for i in nearest]
    return list(dict.fromkeys(found))


def _frame(tower: TextTower) -> tuple[int, int]:
    """What the tokens of two different texts share at either end."""
    first, second = (tokens.ids for tokens in tower.tokenize(["a", "no"]))
    before, after = (
        next((i for i, (a, b) in enumerate(zip(first[::way], second[::way], strict=False)) if a != b), 0)
        for way in (1, -1)
    )
    return before, after
