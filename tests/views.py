"""Awkward views of a linear layer's x, weight and bias, all of the same M, N and K."""

from tests.helpers import offset, padded

VIEWS = {
    "offset x": lambda x, w, b: (offset(x), w, b),
    "offset weight": lambda x, w, b: (x, offset(w), b),
    "offset bias": lambda x, w, b: (x, w, offset(b)),
    "padded x": lambda x, w, b: (padded(x), w, b),
    "padded weight": lambda x, w, b: (x, padded(w), b),
    "stride 0 x": lambda x, w, b: (x[:1].expand_as(x), w, b),
    "stride 0 bias": lambda x, w, b: (x, w, b[:1].expand_as(b)),
    "transposed x": lambda x, w, b: (x.t().contiguous().t(), w, b),
    "transposed weight": lambda x, w, b: (x, w.t().contiguous().t(), b),
    "permuted batch": lambda x, w, b: (x.unflatten(0, (2, -1)).transpose(0, 1), w, b),
}
