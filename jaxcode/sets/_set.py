"""The protocol of a set."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from jaxcode._core import Pytree, Scalar, definer, drop_stale_members, epsilon, norm, supplies
from jaxcode._covering import volumetric
from jaxcode._rows import Labels
from jaxcode.sets import _adapters
from jaxcode.sets._structure import Structure

# A caller may pass any kind of array. A method's own code is always given JAX's.
Points: TypeAlias = Float[Any, "*batch dim"]


_PRIVATE_DESCRIPTIONS = "_structure", "_contains", "_tolerance", "_middle"


class Set(Pytree, ABC):
    """A compact subset of R^dim. Methods act on the last axis, and work under `jit` and `vmap`.

    A subclass declares its fields as a dataclass does, and supplies `dim`, `convex`, `max_norm`
    and `project`. The first three may be fields or properties. The other members are optional.

    Write each method for one point, in JAX. It is given a checked array of floats, with the set's
    own floats cast to match, and is mapped over any batch. `extend.check_set` tests the result.
    A subclass that overrides `project` or `members` is another set, and inherits no other member.
    """

    _ALWAYS_STATIC = "dim", "convex", "sizes"

    def __init_subclass__(cls) -> None:
        for name, adapter in _adapters.BY_METHOD.items():
            if (source := definer(cls, name)) is cls or not issubclass(source, Set):
                setattr(cls, name, adapter(vars(source)[name]))
        super().__init_subclass__()
        derived = *_adapters.BY_METHOD, "convex", "max_norm", "diameter", *_PRIVATE_DESCRIPTIONS
        drop_stale_members(cls, Set, "project", (*derived, "sizes"))
        drop_stale_members(cls, Set, "members", derived)

    @property
    @abstractmethod
    def dim(self) -> int:
        """The length of a member."""

    @property
    @abstractmethod
    def convex(self) -> bool:
        """Whether the set is convex by construction."""

    @property
    @abstractmethod
    def max_norm(self) -> Scalar:
        """The largest Euclidean norm of a member, or an upper bound on it."""

    @abstractmethod
    def project(self, x: Points) -> Float[Array, "*batch dim"]:
        """A member nearest to `x`.

        Solvers read the active face off this function's derivative, so that must be exact.
        """

    @property
    def diameter(self) -> Scalar:
        """The largest distance between two members; by default, the bound 2 `max_norm`."""
        return 2 * self.max_norm

    @_adapters.on_points
    def contains(self, x: Points) -> Bool[Array, " *batch"]:
        """Whether `x` is within 32 eps `max_norm` of the set, where eps is 1.2e-7 in float32."""
        return self._contains(x) & jnp.all(jnp.isfinite(x), -1)

    @_adapters.on_keys
    def sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        """`n` independent members, for a JAX key or an integer.

        Those of a built-in set are uniform. By default they are projections of normal points.
        """
        return self.project(jax.random.normal(key, (n, self.dim)) * self.max_norm / self.dim**0.5)

    def support(self, v: Points) -> Float[Array, " *batch"]:
        """The largest inner product of `v` with a member. ADMM and duality gaps need it."""
        self._lacks("support")

    @_adapters.as_upper_bound
    def farthest(self, x: Points) -> Float[Array, " *batch"]:
        """An upper bound on the distance from `x` to any member.

        That of a built-in set is exact but for rounding. By default it is |x| + `max_norm`.
        """
        return norm(x) + self.max_norm

    @_adapters.on_radii
    def log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        """An upper bound on the log of how many members come within `eps` of all the others.

        By default it is the volumetric bound, which holds for any subset of a ball.
        """
        return volumetric(self.dim, self.max_norm, eps)

    @property
    def sizes(self) -> tuple[int, ...] | None:
        """For a finite set, the range of each index that names a member; otherwise None.

        A set that has sizes supplies `members` and `locate`. Its codes are then kept as indices.
        """
        return None

    def members(
        self, indices: Int[Array, "*batch factors"], dtype: DTypeLike = float
    ) -> Float[Array, "*batch dim"]:
        """The members of a finite set that these indices name, with an index for each size."""
        self._lacks("members")

    def locate(self, x: Points) -> Int[Array, "*batch factors"]:
        """The indices of the member of a finite set that is nearest to `x`."""
        self._lacks("locate")

    def _lacks(self, name: str) -> NoReturn:
        raise NotImplementedError(f"this needs the method `{name}`, which {self} does not have")

    def _in_columns(self, columns: Labels) -> Set:
        return self

    def _structure(self) -> Structure:
        return Structure()

    def _contains(self, x: Float[Array, "*batch dim"]) -> Bool[Array, " *batch"]:
        return norm(x - self.project(x)) <= self._tolerance(x.dtype)

    def _tolerance(self, dtype: DTypeLike) -> Scalar:
        """How far outside the set `contains` lets a point of this type lie."""
        return 32 * epsilon(dtype) * self.max_norm

    def _middle(self) -> Float[Array, " dim"]:
        """A point from which no member is far."""
        return jnp.zeros(self.dim)


def structure(codebook: Set) -> Structure:
    """What a set knows of its own form. That of a user's set is empty."""
    return codebook._structure()


def domain_in_columns(domain: Set, columns: Labels | None) -> Set:
    """A domain for rows with these columns, by which any labels of its own are matched."""
    return domain if columns is None else domain._in_columns(columns)


def has_support(codebook: Set) -> bool:
    """Whether `support` works."""
    factors = structure(codebook).factors or ()
    return supplies(codebook, Set.support) and all(map(has_support, factors))


def affine_dim(codebook: Set) -> int:
    """An upper bound on the dimension of the smallest affine space that holds the set."""
    form = structure(codebook)
    if form.factors:
        return sum(map(affine_dim, form.factors))
    return codebook.dim - (form.total is not None)


def nearest_to_zero(codebook: Set, dtype: DTypeLike) -> Float[Array, " dim"]:
    """The member that stands in for a code where there is none."""
    zero = jnp.zeros(codebook.dim, dtype)
    form = structure(codebook)
    return zero if form.has_only("radius") or form.is_sparse else codebook.project(zero)
