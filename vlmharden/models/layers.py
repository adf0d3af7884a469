"""A backbone's inner layers, pooled to one vector per input. Whoever holds the weights can read them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vlmharden.checkpoint.towers import Tower

POOLING = 1
"""Raised whenever layers are chosen or pooled in a new way, so that cached ones are not reused."""


def inner_layers(backbone: nn.Module) -> list[nn.Module]:
    """Of the backbone's largest stack of blocks: the one two thirds of the way up, and the last two."""
    stacks = (module for module in backbone.modules() if isinstance(module, nn.ModuleList))
    stack = max(
        stacks, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList()
    )
    depth = len(stack)
    return [stack[number - 1] for number in sorted({-(-2 * depth // 3), depth - 1, depth}) if number > 0]


@contextmanager
def pooling_layers(tower: Tower, inputs: Sequence[Any]) -> Iterator[Callable[[], Tensor]]:
    """Watches the backbone run on `inputs`. Yields a function for each layer's mean, at length 1, in a row.

    A backbone with no stack of blocks gives one column of zeros.
    """
    lengths = [tower.n_tokens(each) for each in inputs]
    means: dict[int, Tensor] = {}

    def keep(number: int, _module: nn.Module, _inputs: object, output: Any) -> None:
        hidden = (output if isinstance(output, Tensor) else output[0]).float()
        # A convolution's output is channels x rows x columns, and a transformer's tokens x channels.
        tokens = (
            hidden.flatten(2).mT if hidden.dim() == 4 else hidden.reshape(len(inputs), -1, hidden.shape[-1])
        )
        pooled = torch.stack([own[:length].mean(0) for own, length in zip(tokens, lengths, strict=True)])
        means[number] = normalize(pooled).cpu()

    with ExitStack() as hooks:
        for number, layer in enumerate(inner_layers(tower.backbone)):
            hooks.enter_context(layer.register_forward_hook(partial(keep, number)))
        yield lambda: torch.cat([*means.values()] or [torch.zeros(len(inputs), 1)], 1)
