"""A module of flax's nnx that `pickle` can find by name. Some versions of jax cannot import nnx."""

import pytest

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)


class Product(nnx.Module):
    def __init__(self, weight):
        self.weight = nnx.Param(weight)

    def __call__(self, codes):
        return codes @ self.weight[...]
