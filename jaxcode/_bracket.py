"""A number that is known to lie between two others."""

from jaxtyping import Array, Bool, Float

from jaxcode._pytree import Pytree


class Bracket(Pytree):
    """`lower` <= the true value <= `upper`, whether or not the method converged.

    Attributes:
        estimate: a best guess between them.
        converged: whether the bracket is as narrow as was asked.
    """

    lower: Float[Array, ""]
    upper: Float[Array, ""]
    estimate: Float[Array, ""]
    converged: Bool[Array, ""]
