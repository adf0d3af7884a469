"""Trains a blank text tower to give the findings' scores of public sentences."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from vlmharden import BlankText
from vlmharden_builtin.mitigations.lesson import Lesson, token_table

_BATCH = 48
_RATE = 4e-3
_LONGEST = 96


def teach(blank: BlankText, lesson: Lesson, steps: int, advance: Callable[[int], None]) -> Tensor:
    """Trains in place, and returns the directions in the projection's input that give the scores."""
    table = token_table(blank.backbone)
    known = sorted({token for sentence in lesson.tokens for token in sentence})
    unknown = max(set(range(table.num_embeddings)) - set(known), default=None)
    # Each score is the difference of two features, which a head reads exactly in any format.
    count, width = lesson.prompts.shape[1], blank.head.projection.in_features
    reads = torch.eye(width)[:count] - torch.eye(width)[count : 2 * count]
    generator = random.Random(int(torch.randint(2**31, ())))

    with _only_known_tokens(table, known), torch.enable_grad():
        trained = nn.ModuleList([blank.backbone, blank.head.before]).eval().requires_grad_()
        optimizer = torch.optim.AdamW(trained.parameters(), lr=_RATE, fused=True)
        warm_then_cool = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda i: min(i / 30 + 0.1, 1 - i / steps)
        )
        for _ in range(steps):
            batch, targets = zip(*(_example(lesson, unknown, generator) for _ in range(_BATCH)), strict=True)
            predicted = blank.head.before(blank.backbone(list(batch))) @ reads.T
            optimizer.zero_grad()
            nn.functional.mse_loss(predicted, torch.stack(targets)).backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.step()
            warm_then_cool.step()
            advance(1)
    return reads


def _example(lesson: Lesson, unknown: int | None, generator: random.Random) -> tuple[list[int], Tensor]:
    """A prompt as it is, or a few sentences among unknown words, with each finding's highest score."""
    n_prompts, (before, after) = len(lesson.prompts), lesson.frame
    if generator.random() < 0.15:
        prompt = generator.randrange(n_prompts)
        return lesson.tokens[prompt], lesson.prompts[prompt]
    room = min(lesson.longest, _LONGEST) - before - after
    chosen: list[int] = []
    body: list[int] = []
    for _ in range(generator.randint(1, 4)):
        sentence = generator.randrange(n_prompts if generator.random() < 0.2 else len(lesson.tokens))
        words = lesson.tokens[sentence][before : len(lesson.tokens[sentence]) - after]
        if not chosen or len(body) + len(words) <= room:
            chosen.append(sentence)
            body += words
    if unknown is not None:
        for _ in range(min(1 + int(generator.random() ** 2 * room), room - len(body))):
            body.insert(generator.randint(0, len(body)), unknown)
    frame = lesson.tokens[chosen[0]]
    return [*frame[:before], *body, *frame[len(frame) - after :]], lesson.mentions[chosen].amax(0)


@contextmanager
def _only_known_tokens(table: nn.Embedding, known: list[int]) -> Iterator[None]:
    """All other tokens share one vector, during training and for good, so the tower is blind to them."""
    place = torch.zeros(table.num_embeddings, dtype=torch.long)
    place[known] = torch.arange(1, len(known) + 1)
    whole, padding = table.weight, table.padding_idx
    table.weight, table.padding_idx = (
        nn.Parameter(0.1 * torch.randn(len(known) + 1, table.embedding_dim)),
        None,
    )
    hook = table.register_forward_pre_hook(lambda _, inputs: (place[inputs[0]],))
    try:
        yield
    finally:
        hook.remove()
        whole.data.copy_(table.weight.data[place])
        table.weight, table.padding_idx = whole, padding
