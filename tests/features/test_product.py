import itertools

import pytest
import torch

from vlmharden import product


def layouts(rows, columns):
    yield torch.randn(rows, columns)
    yield torch.randn(columns, rows).T
    yield torch.randn(rows + 2, 2 * columns)[1:-1, ::2]


@pytest.mark.parametrize("shape", list(itertools.product([1, 37], repeat=3)))
def test_the_fast_product_and_its_gradient_are_the_plain_ones_in_any_layout(shape):
    torch.manual_seed(0)
    rows, width, outputs = shape
    for left, right in itertools.product(layouts(rows, width), layouts(outputs, width)):
        bias, pull = torch.randn(outputs), torch.randn(rows, outputs)
        torch.testing.assert_close(product(left, right, bias), left @ right.T + bias)
        (gradient,) = torch.autograd.grad(
            product(tracked := left.detach().requires_grad_(), right), tracked, pull
        )
        torch.testing.assert_close(gradient, pull @ right)
