"""Choose a solver from a scheme's structure."""

from jaxcode._encoding.exhaustive import Exhaustive
from jaxcode._encoding.projected_gradient import ProjectedGradient
from jaxcode._encoding.quasi_newton import QuasiNewton
from jaxcode._encoding.solver import Solver
from jaxcode._scheme import Scheme, check_scheme

# Past this length of code, a k x k matrix per row costs more than the steps that it saves.
_WIDEST_FOR_MATRICES = 64


def default(scheme: Scheme) -> Solver:
    """The solver that `encode` uses for this scheme when it is given none.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Ball(2), jc.decoders.MLP([2, 8, 5], key=0))
    >>> jc.solvers.default(scheme).replace(restarts=15)
    QuasiNewton(max_steps=500, tolerance=0.0003, restarts=15)
    """
    check_scheme(scheme)
    for solver in (Exhaustive(),):
        if solver._applies(scheme):
            return solver
    return QuasiNewton() if scheme.codebook.dim <= _WIDEST_FOR_MATRICES else ProjectedGradient()
