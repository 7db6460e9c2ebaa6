"""Classical nonlinear least-squares models, each written once for NumPy and for JAX.

The regression models go by their names in NIST's Statistical Reference Datasets, and the test
functions by theirs in the collection of More, Garbow and Hillstrom. Only the formulas are used:
the rows are simulated around `solution`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A curve, `formula(xp, x, *parameters)`, where `xp` is `numpy` or `jax.numpy`.

    Attributes:
        x: where the curve is sampled.
        solution: typical parameters.
        start: where both searches begin.
        noise: the standard deviation of the error in each entry of a row.
    """

    formula: Callable[..., Any]
    x: Sequence[float] | np.ndarray
    solution: Sequence[float]
    start: Sequence[float]
    noise: float

    def __call__(self, xp: Any, code: Any) -> Any:
        x = xp.asarray(np.float32(self.x), dtype=code.real.dtype)
        return xp.asarray(self.formula(xp, x, *code))


def _saturation(xp: Any, x: Any, a: Any, b: Any) -> Any:
    return a * (1 - xp.exp(-b * x))


def _three_decays(xp: Any, x: Any, *h: Any) -> Any:
    return sum(h[i] * xp.exp(-h[i + 1] * x) for i in (0, 2, 4))


def _two_peaks(xp: Any, x: Any, *h: Any) -> Any:
    peaks = sum(h[i] * xp.exp(-(((x - h[i + 1]) / h[i + 2]) ** 2)) for i in (2, 5))
    return h[0] * xp.exp(-h[1] * x) + peaks


def _rational(xp: Any, x: Any, *h: Any) -> Any:
    """A ratio of polynomials of one degree. The denominator's constant term is 1."""
    degree = len(h) // 2
    above = sum(h[i] * x**i for i in range(degree + 1))
    return above / (1 + sum(h[degree + i] * x**i for i in range(1, degree + 1)))


def _helical_valley(xp: Any, x: Any, a: Any, b: Any, c: Any) -> Any:
    radius = xp.sqrt(a**2 + b**2)
    turns = xp.arctan(b / (radius + a)) / np.pi
    return [10 * (c - 10 * turns), 10 * (radius - 1), c]


def _powell_singular(xp: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


def _wood(xp: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return [*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


def _brown_dennis(xp: Any, x: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    return (a + x * b - xp.exp(x)) ** 2 + (c + d * xp.sin(x) - xp.cos(x)) ** 2


_span = np.linspace
# fmt: off
MODELS = {
    "misra1a": Model(_saturation, _span(77, 760, 14), [239, 5.5e-4], [500, 1e-4], 0.1),
    "boxbod": Model(_saturation, [1, 2, 3, 5, 7, 10], [214, 0.547], [100, 0.75], 10),
    "misra1b": Model(
        lambda xp, x, a, b: a * (1 - (1 + b * x / 2) ** -2),
        _span(77, 760, 14), [338, 3.9e-4], [500, 1e-4], 0.08,
    ),
    "michaelis-menten": Model(
        lambda xp, x, a, b: a * x / (b + x),
        np.geomspace(0.02, 1.1, 12), [213, 0.064], [100, 1], 10,
    ),
    "chwirut": Model(
        lambda xp, x, a, b, c: xp.exp(-a * x) / (b + c * x),
        _span(0.5, 6, 40), [0.19, 6.1e-3, 1.05e-2], [0.1, 0.01, 0.02], 3,
    ),
    "danwood": Model(
        lambda xp, x, a, b: a * x**b, _span(1.3, 1.7, 6), [0.769, 3.86], [1, 5], 0.03
    ),
    "decay": Model(
        lambda xp, x, a, b, c: a * xp.exp(-b * x) + c,
        _span(0, 1, 40), [2, 3.5, 0.25], [10, 1, 1], 0.02,
    ),
    "lanczos": Model(
        _three_decays, _span(0, 1.15, 24),
        [0.095, 1, 0.86, 3, 1.56, 5], [0.5, 0.7, 3.6, 4.2, 4, 6.3], 1e-3,
    ),
    "gauss": Model(
        _two_peaks, _span(1, 250, 100),
        [98.8, 0.0105, 100, 67.5, 23.1, 72, 179, 18.4], [94, 0.0105, 99, 63, 25, 71, 180, 20], 2.3,
    ),
    "kirby2": Model(
        _rational, _span(10, 370, 60),
        [1.67, -0.139, 2.6e-3, -1.72e-3, 2.17e-5], [2, -0.1, 3e-3, -1e-3, 1e-5], 0.16,
    ),
    "thurber": Model(
        _rational, _span(-3, 2.2, 37),
        [1288, 1491, 583, 75.4, 0.966, 0.398, 0.0497], [1300, 1500, 500, 75, 1, 0.4, 0.05], 14,
    ),
    "mgh09": Model(
        lambda xp, x, a, b, c, d: a * (x**2 + x * b) / (x**2 + x * c + d),
        np.geomspace(0.0625, 4, 11), [0.193, 0.191, 0.123, 0.136], [0.25, 0.39, 0.415, 0.39], 6e-3,
    ),
    "mgh10": Model(
        lambda xp, x, a, b, c: a * xp.exp(b / (x + c)),
        _span(50, 125, 16), [5.6e-3, 6181, 345], [0.02, 4000, 250], 2.6,
    ),
    "mgh17": Model(
        lambda xp, x, a, b, c, d, e: a + b * xp.exp(-x * d) + c * xp.exp(-x * e),
        _span(0, 320, 33), [0.375, 1.94, -1.46, 0.0129, 0.0221], [0.5, 1.5, -1, 0.01, 0.02], 1.4e-3,
    ),
    "eckerle4": Model(
        lambda xp, x, a, b, c: a / b * xp.exp(-(((x - c) / b) ** 2) / 2),
        _span(400, 500, 70), [1.55, 4.09, 451.5], [1.5, 8, 450], 7e-3,
    ),
    "rat42": Model(
        lambda xp, x, a, b, c: a / (1 + xp.exp(b - c * x)),
        _span(9, 79, 9), [72.5, 2.62, 0.0674], [100, 1, 0.1], 1.2,
    ),
    "rat43": Model(
        lambda xp, x, a, b, c, d: a / (1 + xp.exp(b - c * x)) ** (1 / d),
        _span(1, 15, 15), [700, 5.28, 0.76, 1.28], [100, 10, 1, 1], 28,
    ),
    "bennett5": Model(
        lambda xp, x, a, b, c: a * (b + x) ** (-1 / c),
        _span(7.4, 12.3, 50), [-2524, 46.7, 0.932], [-2000, 50, 0.8], 2e-3,
    ),
    "damped-sine": Model(
        lambda xp, x, a, b, c, d: a * xp.exp(-b * x) * xp.sin(c * x + d),
        _span(0, 4, 60), [3, 0.5, 5, 1], [1, 1, 4.5, 0.5], 0.05,
    ),
    "rosenbrock": Model(
        lambda xp, x, a, b: [10 * (b - a**2), 1 - a], [], [1, 1], [-1.2, 1], 0.01
    ),
    "freudenstein-roth": Model(
        lambda xp, x, a, b: [a - 13 + ((5 - b) * b - 2) * b, a - 29 + ((b + 1) * b - 14) * b],
        [], [5, 4], [0.5, -2], 0.01,
    ),
    "powell-badly-scaled": Model(
        lambda xp, x, a, b: [1e4 * a * b - 1, xp.exp(-a) + xp.exp(-b) - 1.0001],
        [], [1.1e-5, 9.1], [0, 1], 1e-5,
    ),
    "brown-badly-scaled": Model(
        lambda xp, x, a, b: [a - 1e6, b - 2e-6, a * b - 2], [], [1e6, 2e-6], [1, 1], 0.01
    ),
    "beale": Model(
        lambda xp, x, a, b: [a * (1 - b), a * (1 - b**2), a * (1 - b**3)],
        [], [3, 0.5], [1, 1], 0.01,
    ),
    "jennrich-sampson": Model(
        lambda xp, x, a, b: xp.exp(x * a) + xp.exp(x * b),
        _span(1, 10, 10), [0.24, 0.28], [0.3, 0.4], 1,
    ),
    "helical-valley": Model(_helical_valley, [], [1, 0, 0], [-1, 0.5, 0], 0.01),
    "bard": Model(
        lambda xp, x, a, b, c: a + x / (b * (16 - x) + c * xp.minimum(x, 16 - x)),
        _span(1, 15, 15), [0.0824, 1.13, 2.34], [1, 1, 1], 0.025,
    ),
    "box-3d": Model(
        lambda xp, x, a, b, c: xp.exp(-x * a) - xp.exp(-x * b) - c * (xp.exp(-x) - xp.exp(-10 * x)),
        _span(0.1, 1, 10), [1, 10, 1], [0, 10, 20], 1e-3,
    ),
    "powell-singular": Model(_powell_singular, [], [0, 0, 0, 0], [3, -1, 0, 1], 0.01),
    "wood": Model(_wood, [], [1, 1, 1, 1], [-3, -1, -3, -1], 0.01),
    "brown-dennis": Model(
        _brown_dennis, _span(0.2, 4, 20), [-11.6, 13.2, -0.403, 0.237], [25, 5, -5, -1], 10
    ),
}
# With the ends of a box. These searches are given no start.
MANY_BASINS = {
    "sine": (
        Model(
            lambda xp, x, a, b, c, d: a * xp.sin(2 * np.pi * b * x + c) + d,
            _span(0, 1, 80), [], [], 0.02,
        ),
        [0, 0.5, 0, -4], [4, 12, 2 * np.pi, 4],
    ),
    "damped-sine": (MODELS["damped-sine"], [0, 0, 1, 0], [5, 1, 15, 2 * np.pi]),
    "narrow-peak": (MODELS["eckerle4"], [0.5, 1, 400], [5, 6, 500]),
}
# fmt: on
