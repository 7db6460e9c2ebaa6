"""An adaptive binary arithmetic code. No message is a prefix of another."""

import collections
import math
from typing import Any

_PRECISION = 48


class Unwritable(ValueError):
    """The code has no word for something, such as the user's function, or it takes too long."""


class Coder:
    """Narrows an interval for each yes or no, by how often each has come in the same context.

    The same calls write a message and read it: a reader ignores the values that it is given, and
    returns those that it reads. So the two cannot disagree about the grammar.
    """

    def __init__(self) -> None:
        self._counts: dict[Any, list[int]] = collections.defaultdict(lambda: [1, 1])
        self._width = 1 << _PRECISION

    def bit(self, context: Any, value: Any) -> bool:
        """One yes or no. Without a context, the two are equally likely."""
        counts = [1, 1] if context is None else self._counts[context]
        split = self._width * counts[0] // sum(counts)
        chosen = self._choose(split, value)
        self._width = self._width - split if chosen else split
        counts[chosen] += 2
        while self._width < 1 << _PRECISION:
            self._width <<= 1
            self._shift()
        return chosen

    def natural(self, context: Any, value: int) -> int:
        """A whole number from 0 up: the length of value + 1 in unary, then its digits."""
        if value < 0:
            raise Unwritable(f"{value} stands where the code has only whole numbers from 0 up")
        length = 1
        while self.bit((context, length), (value + 1).bit_length() > length):
            length += 1
        number = 1
        for place in reversed(range(length - 1)):
            own = (context, length, number) if number < 4 else None
            number = 2 * number + self.bit(own, (value + 1) >> place & 1)
        return number - 1

    def integer(self, context: Any, value: int) -> int:
        """A whole number of either sign."""
        size = self.natural(context, abs(value))
        return -size if size and self.bit((context, "sign"), value < 0) else size

    def _choose(self, split: int, value: Any) -> bool:
        raise NotImplementedError

    def _shift(self) -> None:
        raise NotImplementedError


class Writer(Coder):
    """Keeps what each scale adds to the interval's lower end."""

    def __init__(self, most: float = math.inf) -> None:
        super().__init__()
        self._terms = [0]
        self._most = most

    def finish(self) -> str:
        """Digits that lie in the interval, whatever follows them. The intervals are disjoint."""
        # The width is at least 2^48, so it holds a whole aligned cell of half that.
        carry = (1 << _PRECISION - 1) - 1
        digits = []
        for term in [*reversed(self._terms), *[0] * (_PRECISION - 1)]:
            carry, digit = divmod(carry + term, 2)
            digits.append("01"[digit])
        return "".join(reversed(digits[_PRECISION - 1 :]))

    def _choose(self, split: int, value: Any) -> bool:
        self._terms[-1] += split * bool(value)
        return bool(value)

    def _shift(self) -> None:
        self._terms.append(0)
        if len(self._terms) > self._most:
            raise Unwritable(f"the message is longer than {self._most} bits")


class Reader(Coder):
    """Keeps how far the message lies above the interval's lower end."""

    def __init__(self, message: str) -> None:
        super().__init__()
        self._digits = iter(message[_PRECISION:])
        self._offset = int(message[:_PRECISION].ljust(_PRECISION, "0"), 2)

    def _choose(self, split: int, value: Any) -> bool:
        chosen = self._offset >= split
        self._offset -= split * chosen
        return chosen

    def _shift(self) -> None:
        self._offset = 2 * self._offset + int(next(self._digits, "0"))
