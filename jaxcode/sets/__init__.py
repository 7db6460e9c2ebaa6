"""Compact sets, used as codebooks H and as data domains Z."""

from jaxcode.sets._balls import Ball, NonnegativeBall, SparseBall, Sphere
from jaxcode.sets._box import Box
from jaxcode.sets._finite import Basis, Finite
from jaxcode.sets._grid import Grid
from jaxcode.sets._product import Product
from jaxcode.sets._set import Set
from jaxcode.sets._simplex import L1Ball, Simplex

__all__ = [
    "Ball",
    "Basis",
    "Box",
    "Finite",
    "Grid",
    "L1Ball",
    "NonnegativeBall",
    "Product",
    "Set",
    "Simplex",
    "SparseBall",
    "Sphere",
]
