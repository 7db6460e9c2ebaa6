"""The precision of matrix products, which GPUs and TPUs round unless they are told not to.

Whatever is reported is computed at full precision. Work that only steers follows the user's
`jax.default_matmul_precision`, if that is set.
"""

import contextlib
from collections.abc import Iterator

import jax

_FULL = None, "highest", "float32"
# JAX keys its caches on these, so a kernel inside another is traced for each of their values.
_fast = jax.make_user_context(None)  # The user's setting, unless that is full precision too.
_steering = jax.make_user_context(False)


@contextlib.contextmanager
def full_products() -> Iterator[None]:
    """A context in which products are at full precision, and the user's setting is remembered."""
    setting = _fast.value or jax.default_matmul_precision.value
    fast = None if setting in _FULL else setting
    with _fast(fast), _steering(False), jax.default_matmul_precision("highest"):
        yield


def steers_fast() -> bool:
    """Whether `steering` changes anything in this kernel."""
    return _fast.value is not None


@contextlib.contextmanager
def steering() -> Iterator[None]:
    """A context, in a kernel, for products on which no reported number rests."""
    with _steering(steers_fast()), jax.default_matmul_precision(_fast.value or "highest"):
        yield


def decoder_precision() -> str | None:
    """What a built-in decoder asks of its products. It may be called outside any kernel."""
    return None if _steering.value else "highest"
