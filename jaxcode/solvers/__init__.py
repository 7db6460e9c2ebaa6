"""Methods for `encode`, and the function that chooses among them."""

from jaxcode.solvers._admm import ADMM
from jaxcode.solvers._beam import Beam
from jaxcode.solvers._bfgs import QuasiNewton
from jaxcode.solvers._block_coordinate import BlockByBlock
from jaxcode.solvers._closed_form import ClosedForm
from jaxcode.solvers._default import default
from jaxcode.solvers._exhaustive import Exhaustive
from jaxcode.solvers._gauss_newton import Newton
from jaxcode.solvers._matching_pursuit import MatchingPursuit
from jaxcode.solvers._projected_gradient import ProjectedGradient
from jaxcode.solvers._solver import Solver

__all__ = [
    "ADMM",
    "Beam",
    "BlockByBlock",
    "ClosedForm",
    "Exhaustive",
    "MatchingPursuit",
    "Newton",
    "ProjectedGradient",
    "QuasiNewton",
    "Solver",
    "default",
]
