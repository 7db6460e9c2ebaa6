"""A set as the constraints that define it, which exact methods ask for in place of its class."""

from typing import TYPE_CHECKING, Any, NamedTuple

from jaxcode._core import Scalar

if TYPE_CHECKING:
    from jaxcode.sets._set import Set


class Structure(NamedTuple):
    """The set is all the points that meet the constraints given. With none, it is unknown.

    Attributes:
        low, high: bounds on the entries: one number, or one for each.
        total: the sum of the entries, which is 1 for a set that `is_simplex`.
        radius, l1_radius: bounds on the Euclidean norm and on the l1 norm.
        nonzeros: the most entries that are not 0.
        factors: sets of which this is the Cartesian product.
        whole: True if the members are the vectors of their own indices.
    """

    low: Any = None
    high: Any = None
    total: Scalar | None = None
    radius: Scalar | None = None
    l1_radius: Scalar | None = None
    nonzeros: int | None = None
    factors: "tuple[Set, ...] | None" = None
    whole: bool | None = None

    def has_only(self, *names: str) -> bool:
        """Whether exactly these constraints are given."""
        return {name for name, value in self._asdict().items() if value is not None} == set(names)

    @property
    def is_box(self) -> bool:
        return self.has_only("low", "high")

    @property
    def is_simplex(self) -> bool:
        return self.has_only("low", "total")

    @property
    def is_sparse(self) -> bool:
        return self.has_only("radius", "nonzeros") or self.has_only("low", "radius", "nonzeros")

    @property
    def is_one_hot(self) -> bool:
        return self.has_only("low", "total", "nonzeros")
