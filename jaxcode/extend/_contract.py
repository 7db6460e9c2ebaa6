"""What the contract checks share: their verdicts, and rows to try a scheme on."""

import functools
import inspect
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, PyTree

from jaxcode._binding import with_rows
from jaxcode._core import is_own, public
from jaxcode._encoding import Problem, decode
from jaxcode._origin import centred, origin_of
from jaxcode._rows import read
from jaxcode._scheme import Scheme, check_scheme

Function = TypeVar("Function", bound=Callable[..., None])
PROBES = 64  # Points, codes or rows in a check.
ROUNDING = 1e-4  # The share of a quantity's size that a check puts down to float32.
_NOISE = 0.3  # In standard deviations of the decoded rows.


def require(holds: Bool[ArrayLike, "..."], owner: object, breach: str) -> None:
    """Raise, with the words that complete a sentence about `owner`, unless all entries hold."""
    if not np.all(holds):
        raise AssertionError(f"{type(owner).__name__} breaks its contract: {breach}")


def naming_failures(check: Function) -> Function:
    """If a method of the object in a check raises, say which, and what the usual causes are."""

    @functools.wraps(check)
    def watched(*given: Any, **named: Any) -> None:
        try:
            check(*given, **named)
        except (TypeError, IndexError, AttributeError) as error:
            owner = type(next(iter((*given, *named.values())), None))
            methods = inspect.getmembers(owner, inspect.isfunction)
            names = {inspect.unwrap(own).__code__: name for name, own in methods if not is_own(own)}
            called = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
            if not (theirs := [names[code] for code in called if code in names]):
                raise
            raise AssertionError(
                f"{owner.__name__} breaks its contract: `{theirs[-1]}` fails. It must be written "
                f"in JAX, and a field that Python reads must be static(). The error was: {error}"
            ) from error

    return public(cast(Function, watched))


def agree(first: PyTree, second: PyTree, share: float = ROUNDING) -> bool:
    """Whether each pair of arrays has one shape, and differs by at most this share of its size."""

    def close(a: ArrayLike, b: ArrayLike) -> bool:
        x, y = np.asarray(a, float), np.asarray(b, float)
        return x.shape == y.shape and bool(np.all(abs(x - y) <= share * abs(y).max(initial=0)))

    return all(jax.tree.leaves(jax.tree.map(close, first, second)))


def require_instance(value: object, protocol: type) -> None:
    """Raise unless `value` follows the protocol, and can be an argument of a jitted function."""
    if not isinstance(value, protocol):
        raise ValueError(
            f"expected an instance of a subclass of {protocol.__name__}, not {value!r}"
        )
    for path, leaf in jax.tree.leaves_with_path(value):
        breach = f"{jax.tree_util.keystr(path)} is not a number or an array, so it must be static()"
        require(isinstance(leaf, int | float) or hasattr(leaf, "dtype"), value, breach)


def trial(scheme: Scheme, data: ArrayLike | None) -> tuple[Scheme, Float[np.ndarray, "rows d"]]:
    """The scheme and some flat rows as a solver or a learner gets them: less any origin."""
    check_scheme(scheme)
    if data is None:
        scheme = centred(scheme, origin_of(scheme))
        return scheme, _noisy_outputs(scheme)
    scheme, rows = with_rows(scheme, data)
    scheme, rows = Problem(scheme, rows.whole()).centred()
    return scheme, read(rows.values, slice(None), np.float32)


def _noisy_outputs(scheme: Scheme) -> Float[np.ndarray, "rows d"]:
    rows = np.reshape(decode(scheme, scheme.codebook.sample(1, PROBES)), (PROBES, -1))
    noise = _NOISE * (rows.std(0).mean() or 1) * np.random.default_rng(0).normal(size=rows.shape)
    rows = (rows + noise).astype(np.float32)
    return rows if scheme.domain is None else np.asarray(scheme.domain.project(rows))
