"""Ways to reach cuBLASLt that no plan serves, as functions of a linear layer's x, weight and bias."""

import torch

from tests.helpers import integers

DOORS = {
    "einsum": lambda x, w, b: torch.einsum("mk,nk->mn", x, w),
    "a batch of one": lambda x, w, b: torch.bmm(x[None], w.T[None]),
    "a batch with a bias": lambda x, w, b: torch.baddbmm(b, x[None], w.T[None]),
    "a sum of products": lambda x, w, b: torch.addbmm(b, x[None], w.T[None]),
    "alpha": lambda x, w, b: torch.addmm(b, x, w.T, alpha=-1),
    "beta": lambda x, w, b: torch.addmm(b, x, w.T, beta=0),
    "a matrix to add": lambda x, w, b: torch.addmm(b + x[:, :1], x, w.T),
}


def with_gradients(linear, shape, dtype=torch.bfloat16, device="cpu"):
    """The result and both gradients, on data whose sums are exact, each rounded to bf16."""
    torch.manual_seed(0)
    m, n, k = shape
    x, weight, gradient = (
        integers(*each, dtype=dtype, device=device, top=1) for each in [(m, k), (n, k), (m, n)]
    )
    result = linear(x.requires_grad_(), weight.requires_grad_())
    return [each.bfloat16() for each in (result, *torch.autograd.grad(result, (x, weight), gradient))]
