"""A backbone's inner layers, pooled to one vector per input. Whoever holds the weights can read them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from vlmharden.checkpoint.towers import Tower

POOLING = 1
"""Raised whenever layers are chosen or pooled in a new way, so that cached ones are not reused."""


def inner_layers(stack: nn.ModuleList) -> list[nn.Module]:
    """The block two thirds of the way up, and the last two."""
    depth = len(stack)
    return [stack[number - 1] for number in sorted({-(-2 * depth // 3), depth - 1, depth}) if number > 0]


@contextmanager
def pooling_layers(tower: Tower, inputs: Sequence[Any]) -> Iterator[Callable[[], Tensor]]:
    """Watches the backbone run on `inputs`. Yields a function for its layers' means, side by side.

    The layers are those of the largest stack of blocks that ran. With none, there is one column of zeros.
    """
    stacks = [module for module in tower.backbone.modules() if isinstance(module, nn.ModuleList)]
    stacks.sort(key=lambda stack: -sum(parameter.numel() for parameter in stack.parameters()))
    outputs: dict[nn.Module, Any] = {}

    def pooled() -> Tensor:
        lengths = [tower.n_tokens(each) for each in inputs]
        for layers in map(inner_layers, stacks):
            if means := [_mean(outputs[layer], lengths) for layer in layers if layer in outputs]:
                return torch.cat(means, 1)
        return torch.zeros(len(inputs), 1)

    with ExitStack() as hooks:
        for layer in (layer for stack in stacks for layer in inner_layers(stack)):
            hooks.enter_context(
                layer.register_forward_hook(lambda own, _, output: outputs.update({own: output}))
            )
        yield pooled


def _mean(output: Any, lengths: Sequence[int | None]) -> Tensor:
    """Over each input's own positions, at length 1."""
    hidden = (output if isinstance(output, Tensor) else output[0]).float()
    if hidden.dim() == 4:  # A convolution's channels x rows x columns.
        hidden = hidden.flatten(2).mT
    tokens = hidden.reshape(len(lengths), -1, hidden.shape[-1])
    return normalize(torch.stack([own[:n].mean(0) for own, n in zip(tokens, lengths, strict=True)])).cpu()
