"""What a set, a decoder, a solver or a learner of your own needs, and checks of their contracts.

Subclass `sets.Set`, `decoders.Decoder`, `solvers.Solver`, `LocalSearch` or `Learner`.
"""

from jaxcode._core import static
from jaxcode._learning.learner import Learner
from jaxcode._rows import TrainingBatch
from jaxcode.decoders._norms import dense_layer
from jaxcode.extend._decoder_contract import check_decoder
from jaxcode.extend._learner_contract import check_learner
from jaxcode.extend._set_contract import check_set
from jaxcode.extend._solver_contract import check_solver
from jaxcode.solvers._local.loop import LocalSearch
from jaxcode.solvers._local.search import Point, Search
from jaxcode.solvers._solver import Batch, BatchSpec, Solution

__all__ = [
    "Batch",
    "BatchSpec",
    "Learner",
    "LocalSearch",
    "Point",
    "Search",
    "Solution",
    "TrainingBatch",
    "check_decoder",
    "check_learner",
    "check_set",
    "check_solver",
    "dense_layer",
    "static",
]
