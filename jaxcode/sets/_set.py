"""What every set offers."""

from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from jaxcode._arguments import as_key, whole
from jaxcode._core import Pytree, Scalar, cast_floats, epsilon, is_traced, norm, widen
from jaxcode._rows import as_array, working_type
from jaxcode.sets._constraints import Constraints


class Set(Pytree):
    """A compact subset of R^dim. Methods act on the last axis, and work under `jit` and `vmap`.

    The public methods check and cast their input. A subclass has `dim`, `convex`, `max_norm` and
    `diameter`, and supplies the private method of the same name as each.
    """

    if TYPE_CHECKING:

        @property
        def dim(self) -> int: ...

    @property
    def convex(self) -> bool:
        """Whether the set is convex by construction."""
        return True

    @property
    def max_norm(self) -> Scalar:
        """The largest Euclidean norm of a member."""
        raise NotImplementedError

    @property
    def diameter(self) -> Scalar:
        """The largest distance between two members."""
        raise NotImplementedError

    def project(self, x: Float[ArrayLike, "*batch dim"]) -> Float[Array, "*batch dim"]:
        """A member nearest to `x`."""
        same, points = self._with(x)
        return same._project(points)

    def contains(self, x: Float[ArrayLike, "*batch dim"]) -> Bool[Array, " *batch"]:
        """Whether `x` is within 32 eps `max_norm` of the set, where eps is 1.2e-7 in float32."""
        same, points = self._with(x)
        return same._contains(points) & jnp.all(jnp.isfinite(points), -1)

    def sample(self, key: PRNGKeyArray | int, n: int) -> Float[Array, "n dim"]:
        """`n` independent members, uniformly distributed."""
        return self._sample(as_key(key), whole("n", n, 0))

    def support(self, v: Float[ArrayLike, "*batch dim"]) -> Float[Array, " *batch"]:
        """The largest inner product of `v` with a member."""
        same, directions = self._with(v)
        return same._support(directions)

    def farthest(self, x: Float[ArrayLike, "*batch dim"]) -> Float[Array, " *batch"]:
        """An upper bound on the distance from `x` to any member, exact but for rounding."""
        same, points = self._with(x)
        return widen(same._farthest(points), self.dim)

    def log_covering(self, eps: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
        """An upper bound on the log of how many members come within `eps` of all the others."""
        radii = as_array(eps, "eps")
        if not is_traced(radii) and not (radii > 0).all():
            raise ValueError(f"eps must be positive, not {eps}")
        radii = jnp.asarray(radii, working_type(radii))
        same = cast_floats(self, radii.dtype)
        diameter = widen(jnp.asarray(self.diameter, radii.dtype), self.dim)
        bound = jnp.where(radii >= diameter, 0, same._log_covering(radii))
        return jnp.where(radii > 0, bound, jnp.nan)

    def _with(self, x: Any) -> tuple[Self, Array]:
        points = as_array(x, "x")
        if points.shape[-1:] != (self.dim,):
            raise ValueError(f"{self} needs a last axis of {self.dim}, not shape {points.shape}")
        dtype = working_type(points)
        return cast_floats(self, dtype), jnp.asarray(points, dtype)

    def _project(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        """Solvers read the active face off this function's derivative, so that must be exact."""
        raise NotImplementedError

    def _track(
        self, x: Float[Array, "*batch dim"], level: Float[Array, "*batch 1"]
    ) -> tuple[Float[Array, "*batch dim"], Float[Array, "*batch 1"]]:
        """A cheap stand-in for the projection of a slowly moving point, exact once it rests.

        `level` is what the last call returned, or 0. It scales with the distance from the set.
        """
        return self._project(x), level

    def _mend(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        """A member close to a result of `_track`."""
        return x

    def _centre(self, atoms: Float[Array, "dim d"]) -> tuple[Float[Array, "dim d"], Array]:
        """Smaller atoms and a row c, such that h @ atoms = h @ smaller + c for every member h."""
        return atoms, jnp.zeros_like(atoms[0])

    def _constraints(self, dtype: Any) -> Constraints | None:
        """The set as bounds, sums and balls, if it is convex and has that form."""
        return None

    def _contains(self, x: Float[Array, "*batch dim"]) -> Bool[Array, " *batch"]:
        return norm(x - self._project(x)) <= self._tolerance(x.dtype)

    def _tolerance(self, dtype: Any) -> Scalar:
        """How far outside the set `contains` lets a point of this type lie."""
        return 32 * epsilon(dtype) * self.max_norm

    def _sample(self, key: PRNGKeyArray, n: int) -> Float[Array, "n dim"]:
        raise NotImplementedError

    def _support(self, v: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        raise NotImplementedError

    def _farthest(self, x: Float[Array, "*batch dim"]) -> Float[Array, " *batch"]:
        raise NotImplementedError

    def _log_covering(self, eps: Float[Array, "..."]) -> Float[Array, "..."]:
        raise NotImplementedError

    def _middle(self) -> Float[Array, " dim"]:
        """A point from which no member is far."""
        raise NotImplementedError

    @property
    def _span(self) -> int:
        """An upper bound on the dimension of the smallest affine space that holds the set."""
        return self.dim

    @property
    def _choices(self) -> tuple[int, ...] | None:
        """For a finite set, the range of each index that names a member; otherwise None."""
        return None

    def _select(self, indices: Int[Array, "*batch factors"], dtype: Any) -> Array:
        """The members of a finite set that these indices name."""
        raise NotImplementedError

    def _locate(self, x: Float[Array, "*batch dim"]) -> Int[Array, "*batch factors"]:
        """The indices of the members of a finite set that are nearest to `x`."""
        raise NotImplementedError

    def _combine(self, indices: Int[Array, " factors"], atoms: Float[Array, "dim d"]) -> Array:
        """member @ atoms, for the member of a finite set that these indices name."""
        return jnp.matmul(self._select(indices, atoms.dtype), atoms, precision="highest")
