"""What your own set, decoder, loss, solver or learner needs, and checks of their contracts.

Subclass `sets.Set`, `decoders.Decoder`, `Loss`, `solvers.Solver`, `LocalSearch` or `Learner`.
"""

from jaxcode._core import static
from jaxcode._learning.learner import Learner
from jaxcode._rows import TrainingBatch
from jaxcode.decoders._norms import dense_layer
from jaxcode.extend._decoder_contract import check_decoder
from jaxcode.extend._learner_contract import check_learner
from jaxcode.extend._loss_contract import check_loss
from jaxcode.extend._set_contract import check_set
from jaxcode.extend._solver_contract import check_solver
from jaxcode.losses import Loss
from jaxcode.solvers._local_search import LocalSearch
from jaxcode.solvers._search import Point, Search
from jaxcode.solvers._solver import Batch, BatchSpec, Solution

__all__ = [
    "Batch",
    "BatchSpec",
    "Learner",
    "LocalSearch",
    "Loss",
    "Point",
    "Search",
    "Solution",
    "TrainingBatch",
    "check_decoder",
    "check_learner",
    "check_loss",
    "check_set",
    "check_solver",
    "dense_layer",
    "static",
]
