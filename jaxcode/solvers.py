"""Methods for `encode`, and the function that chooses among them."""

from jaxcode._encoding.admm import ADMM
from jaxcode._encoding.block_by_block import BlockByBlock
from jaxcode._encoding.choice import default
from jaxcode._encoding.closed_form import ClosedForm
from jaxcode._encoding.exhaustive import Exhaustive
from jaxcode._encoding.projected_gradient import ProjectedGradient
from jaxcode._encoding.pursuit import MatchingPursuit
from jaxcode._encoding.quasi_newton import QuasiNewton
from jaxcode._encoding.solver import Solver

__all__ = [
    "ADMM",
    "BlockByBlock",
    "ClosedForm",
    "Exhaustive",
    "MatchingPursuit",
    "ProjectedGradient",
    "QuasiNewton",
    "Solver",
    "default",
]
