"""A scheme as a string of bits, under a prefix code that is fixed in advance, and back.

The code loses nothing. It is short when each array holds small multiples of one number.
"""

import dataclasses
import fractions
import functools
import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxcode import decoders
from jaxcode._certificates.training.description_length.arithmetic_code import (
    Coder,
    Reader,
    Unwritable,
    Writer,
)
from jaxcode._core import from_fields
from jaxcode._registry import CLASSES, LATER_FIELDS
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of

_WORDS = (None, True, False, "kernel", "bias", "max", "average", *decoders.ACTIVATIONS)
_KINDS = ("word", "int", "tuple", "class", "array", "dict", "float", "domain", "centre")


def write(scheme: Scheme, domain: Set, most: float = math.inf) -> str:
    """The scheme without its starts, in at most so many bits. The reader knows the domain too."""
    writer = Writer(most)
    _Grammar(writer, domain, writing=True).value("scheme", scheme.replace(starts=None))
    return writer.finish()


def read(message: str, domain: Set) -> Scheme:
    """The scheme that `write` was given."""
    with jax.enable_x64(True):
        return _Grammar(Reader(message), domain, writing=False).value("scheme", None)


class _Grammar:
    """Each method codes one value and returns it. A reader is given None in its place."""

    def __init__(self, coder: Coder, domain: Set, *, writing: bool) -> None:
        self.coder = coder
        self.domain = domain
        self.writing = writing
        self.arrays = 0

    def value(self, place: Any, value: Any) -> Any:
        kind = _KINDS[self.coder.natural((place, "kind"), _KINDS.index(self._kind(value)))]
        return getattr(self, f"_{kind}")((place, kind), value)

    def _kind(self, value: Any) -> str:
        if value is self.domain:
            return "domain"
        if value is None or isinstance(value, bool | str):
            return "word"
        if isinstance(value, jax.Array | np.ndarray | np.generic):
            is_float = value.dtype in (np.float32, np.float64)
            is_centre = is_float and np.array_equal(value, self._middle.astype(value.dtype))
            return "centre" if is_centre else "array"
        if type(value) in CLASSES:
            return "class"
        if type(value) not in (int, float, tuple, dict):
            raise Unwritable(f"{type(value).__name__} is not one of jaxcode's own classes")
        return type(value).__name__

    def _domain(self, place: Any, value: Any) -> Set:
        return self.domain

    @functools.cached_property
    def _middle(self) -> Float[np.ndarray, " d"]:
        return centre_of(self.domain)

    def _centre(self, place: Any, value: Any) -> Float[np.ndarray, " d"]:
        """The reader knows the domain's centre, so its digits cost nothing in any units."""
        is_double = self.coder.bit("double", self.writing and value.dtype == np.float64)
        return self._middle.astype(np.float64 if is_double else np.float32)

    def _word(self, place: Any, value: Any) -> Any:
        return _WORDS[self.coder.natural(place, _WORDS.index(value))]

    def _int(self, place: Any, value: Any) -> int:
        return self.coder.natural(place, value or 0)

    def _float(self, place: Any, value: Any) -> float:
        top, bottom = float(value or 0).as_integer_ratio()
        twos = (top & -top).bit_length() - 1 if top else 0
        odd = self.coder.integer((place, "odd"), top >> twos)
        return math.ldexp(odd, self.coder.integer((place, "twos"), twos + 1 - bottom.bit_length()))

    def _items(self, place: Any, items: Any) -> list[Any]:
        """The items, or as many placeholders."""
        count = self.coder.natural(place, len(items or ()))
        return list(items) if self.writing else [None] * count

    def _tuple(self, place: Any, value: Any) -> tuple[Any, ...]:
        return tuple(self.value(place, item) for item in self._items(place, value))

    def _dict(self, place: Any, value: Any) -> dict[str, Any]:
        keys = [self._word((place, "key"), key) for key in self._items(place, sorted(value or ()))]
        return {key: self.value((place, key), value[key] if self.writing else None) for key in keys}

    def _class(self, place: Any, value: Any) -> Any:
        kind = CLASSES[self.coder.natural(place, CLASSES.index(type(value)) if self.writing else 0)]
        fields = {}
        for field in dataclasses.fields(kind):
            if field.name in LATER_FIELDS:  # The certified scheme has none.
                continue
            own = getattr(value, field.name, None)
            usual: Any = field.default
            same = type(own) is type(usual) and own == usual
            if usual is dataclasses.MISSING or not self.coder.bit((field.name, "usual"), same):
                usual = self.value(field.name, own)
            fields[field.name] = usual
        return value if self.writing else from_fields(kind, fields)

    def _array(self, place: Any, value: Any) -> Any:
        array = np.asarray(value if self.writing else np.float32(0))
        if array.dtype not in (np.float32, np.float64) or not np.isfinite(array).all():
            raise Unwritable("the scheme's arrays must be finite, and float32 or float64")
        dtype = np.float64 if self.coder.bit("double", array.dtype == np.float64) else np.float32
        shape = [self._int("size", size) for size in self._items("axes", array.shape)]
        # The step is the greatest common divisor of the entries, which are all fractions.
        values, which = np.unique(array, return_inverse=True)
        exact = [fractions.Fraction(float(own)) for own in values]
        bottom = max(own.denominator for own in exact)
        step = fractions.Fraction(math.gcd(*(int(own * bottom) for own in exact)), bottom)
        multiples = [int(own / (step or 1)) for own in exact]
        step = fractions.Fraction(self._float("step", float(step)))
        self.arrays = self.arrays + 1
        given = [multiples[i] for i in which.ravel()] if self.writing else [0] * math.prod(shape)
        if self.coder.bit("constant", len(values) == 1):
            found = [self.coder.integer("level", given[0])] * len(given)
        else:
            found = [self.coder.integer(self.arrays, multiple) for multiple in given]
        if self.writing:
            return value
        return np.array([float(multiple * step) for multiple in found], dtype).reshape(shape)
