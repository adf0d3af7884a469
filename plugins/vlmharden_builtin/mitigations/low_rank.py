"""Weights of exactly low rank in every floating-point format.

Rounding a low-rank matrix leaves errors of full rank, from which an attacker can recover every backbone
feature. So the weight is a product of integer factors, with entries of at most 256 and a power-of-two scale
per row: bfloat16, float16 and float32 all store that bit for bit, whatever a user later converts it to.
"""

import math

import torch
from torch import Tensor, nn

from vlmharden_builtin.mitigations.cutting import row_basis

WIDE = 256
"""From this many features on, a few random directions hold little of a report, and act as noise."""
_LARGEST = 256
_SMALLEST_EXPONENT = -24
"""Float16's finest step."""


def set_low_rank(layer: nn.Linear, reads: Tensor, anchors: Tensor, targets: Tensor) -> None:
    """Make `layer` see only about the directions `reads`, and send `anchors` about to `targets`.

    All three hold one vector per row, in float64.
    """
    right = _integer_rows(reads)
    seen = anchors @ right.T
    if layer.bias is None:
        left = torch.linalg.pinv(seen, rtol=1e-9) @ targets
    else:
        left = torch.linalg.pinv(seen - seen.mean(0), rtol=1e-9) @ (targets - targets.mean(0))
    weight = _integer_product(left.T, right)

    layer.weight.data = weight.to(layer.weight)
    if layer.bias is not None:
        layer.bias.data = (targets.mean(0) - weight @ anchors.mean(0)).to(layer.bias)


def _integer_rows(reads: Tensor) -> Tensor:
    """Small integers with nearly the same span."""
    if torch.equal(reads, reads.sign()):
        return reads
    basis, width = row_basis(reads), reads.shape[1]
    # The two factors share the product's range. Rounding errors on this side are random directions, which
    # a wide head can spare its precision for, but which hand much of the report to a narrow one.
    budget = _LARGEST / (5 * math.sqrt(len(basis)))
    deviation = math.sqrt(budget) * (0.5 if width >= WIDE else 1.8)
    return (basis * deviation * math.sqrt(width)).round().clamp(-_LARGEST // 4, _LARGEST // 4)


def _integer_product(left: Tensor, right: Tensor) -> Tensor:
    """Each row of `left` is rounded at the finest scale that keeps its row of the product in range."""
    largest = (left @ right).abs().amax(1, keepdim=True)
    exponent = (largest / _LARGEST).log2().ceil().clamp(min=_SMALLEST_EXPONENT)
    while True:
        integers = (left / 2**exponent).round() @ right
        too_large = integers.abs().amax(1, keepdim=True) > _LARGEST
        if not too_large.any():
            return integers * 2**exponent
        exponent += too_large
