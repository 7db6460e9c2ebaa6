"""What every layer builds on: the entry from a user's code, pytrees, arithmetic and the device."""

from jaxcode._core.bracket import Bracket
from jaxcode._core.device import profile
from jaxcode._core.entry import public, warn
from jaxcode._core.margins import FLOAT32_MARGIN, FLOAT64_MARGIN, FORMULA_MARGIN, LEAST_POSITIVE
from jaxcode._core.memory import BLOCK_NUMBERS, CACHE_NUMBERS, MOST_NUMBERS, SAMPLE_NUMBERS
from jaxcode._core.numerics import (
    Mask,
    Scalar,
    argmin,
    cast_floats,
    choose,
    divide,
    entries,
    epsilon,
    in_float64,
    is_float,
    is_traced,
    is_tracing,
    kernel,
    magnitude,
    masked,
    norm,
    pairwise_sum,
    require_concrete,
    static_kernel,
    widen,
)
from jaxcode._core.pytree import Fixed, Pytree, static

__all__ = [
    "BLOCK_NUMBERS",
    "CACHE_NUMBERS",
    "FLOAT32_MARGIN",
    "FLOAT64_MARGIN",
    "FORMULA_MARGIN",
    "LEAST_POSITIVE",
    "MOST_NUMBERS",
    "SAMPLE_NUMBERS",
    "Bracket",
    "Fixed",
    "Mask",
    "Pytree",
    "Scalar",
    "argmin",
    "cast_floats",
    "choose",
    "divide",
    "entries",
    "epsilon",
    "in_float64",
    "is_float",
    "is_traced",
    "is_tracing",
    "kernel",
    "magnitude",
    "masked",
    "norm",
    "pairwise_sum",
    "profile",
    "public",
    "require_concrete",
    "static",
    "static_kernel",
    "warn",
    "widen",
]
