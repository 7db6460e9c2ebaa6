"""The migration that opens pickles of releases up to 4486ddd, which name classes by their modules.

`pickle.load` imports the module that a pickle names, and looks the class up there. A module that
is gone is made up when it is asked for, and one that remains is lent any class that has left it.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from jaxcode._encoding import risk
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme
from jaxcode.pickles import CLASSES

# Each module of a release, with the stable names of the classes that it defined. A class went by
# its stable name's last part. These are facts about the releases, so moving a class changes none.
_RELEASED: dict[str, tuple[str, ...]] = {
    "_certificates.certificate": ("jaxcode.Certificate",),
    "_certificates.covering_estimate": ("jaxcode.CoveringEstimate",),
    "_certificates.paper_table": ("Verdict", "jaxcode.PaperBounds"),
    "_certificates.transport": ("jaxcode.TransportCertificate",),
    "_compression.search": ("jaxcode.Neighbours",),
    "_core.bracket": ("jaxcode.Bracket",),
    "_core.pytree": ("Fixed",),
    "_encoder": ("Encoder",),
    "_encoding.result": ("jaxcode.Encoding", "jaxcode.Status"),
    "_learning.gradient.descent": ("descent.State", "Descent"),
    "_learning.gradient.relative_adam": ("relative_adam.State",),
    "_learning.learner": ("jaxcode.extend.Learner",),
    "_learning.progress": ("jaxcode.Progress",),
    "_learning.result": ("jaxcode.Fit",),
    "_learning.risk_curve": ("jaxcode.RiskCurve",),
    "_prior": ("jaxcode.Prior",),
    "_rows.training_set": ("jaxcode.extend.TrainingBatch",),
    "_scheme": ("jaxcode.Scheme",),
    "_union": ("Tagged", "Union"),
    "decoders._blockwise": ("jaxcode.decoders.Blockwise",),
    "decoders._conv": ("jaxcode.decoders.Conv",),
    "decoders._conv_layer": ("jaxcode.decoders.ConvLayer",),
    "decoders._decoder": ("jaxcode.decoders.Decoder",),
    "decoders._flax": ("LinenDecoder", "_Graph", "NnxDecoder"),
    "decoders._function": ("Function", "_Untrained"),
    "decoders._linear": ("jaxcode.decoders.Linear",),
    "decoders._mlp": ("jaxcode.decoders.MLP",),
    "decoders._norms": ("jaxcode.decoders.Norms",),
    "decoders._quantizer": ("jaxcode.decoders.Quantizer",),
    "decoders._shallow": ("jaxcode.decoders.Shallow",),
    "decoders._trellis": ("Trellis",),
    "losses._loss": ("jaxcode.losses.Loss",),
    "losses._standard": (
        "jaxcode.losses.Squared",
        "jaxcode.losses.Huber",
        "jaxcode.losses.Poisson",
    ),
    "rate_distortion._blahut_arimoto": ("jaxcode.rate_distortion.Channel",),
    "rate_distortion._floors": ("jaxcode.rate_distortion.Floor", "jaxcode.rate_distortion.Floors"),
    "sets._balls": (
        "jaxcode.sets.Ball",
        "jaxcode.sets.Sphere",
        "jaxcode.sets.NonnegativeBall",
        "jaxcode.sets.SparseBall",
    ),
    "sets._box": ("jaxcode.sets.Box",),
    "sets._finite": ("jaxcode.sets.Basis", "jaxcode.sets.Finite"),
    "sets._grid": ("jaxcode.sets.Grid",),
    "sets._product": ("jaxcode.sets.Product",),
    "sets._set": ("jaxcode.sets.Set",),
    "sets._simplex": ("jaxcode.sets.Simplex", "jaxcode.sets.L1Ball"),
    "solvers._any_loss": ("jaxcode.solvers.Newton",),
    "solvers._finite.beam": ("jaxcode.solvers.Beam",),
    "solvers._finite.block_coordinate": ("jaxcode.solvers.BlockByBlock",),
    "solvers._finite.exhaustive": ("jaxcode.solvers.Exhaustive",),
    "solvers._linear.admm": ("jaxcode.solvers.ADMM",),
    "solvers._linear.closed_form": ("jaxcode.solvers.ClosedForm",),
    "solvers._linear.matching_pursuit": ("jaxcode.solvers.MatchingPursuit",),
    "solvers._local.bfgs": ("jaxcode.solvers.QuasiNewton",),
    "solvers._local.loop": ("jaxcode.extend.LocalSearch",),
    "solvers._local.projected_gradient": ("jaxcode.solvers.ProjectedGradient",),
    "solvers._local.search": ("jaxcode.extend.Point", "jaxcode.extend.Search"),
    "solvers._solver": (
        "jaxcode.extend.BatchSpec",
        "jaxcode.extend.Batch",
        "jaxcode.extend.Solution",
        "jaxcode.solvers.Solver",
    ),
    "solvers._status": ("jaxcode.Status",),
    "transport._entropic": ("Targets",),
    "transport._laws": ("jaxcode.transport.Law", "jaxcode.transport.NearestLaw", "SmoothLaw"),
    "transport._mixture": ("Mixture",),
    "transport._problem": ("Cloud",),
    "transport._sinkhorn": ("jaxcode.transport.SinkhornEstimate",),
    # Only in release dc1fe70.
    "_bracket": ("jaxcode.Bracket",),
    "_certificates.by_transport": ("jaxcode.TransportCertificate",),
    "_encoding.admm": ("jaxcode.solvers.ADMM",),
    "_encoding.block_by_block": ("jaxcode.solvers.BlockByBlock",),
    "_encoding.closed_form": ("jaxcode.solvers.ClosedForm",),
    "_encoding.exhaustive": ("jaxcode.solvers.Exhaustive",),
    "_encoding.projected_gradient": ("jaxcode.solvers.ProjectedGradient",),
    "_encoding.pursuit": ("jaxcode.solvers.MatchingPursuit",),
    "_encoding.quasi_newton": ("jaxcode.solvers.QuasiNewton",),
    "_encoding.solver": ("jaxcode.solvers.Solver",),
    "_learning.descent": ("Descent", "descent.State"),
    "_learning.relative_adam": ("relative_adam.State",),
    "_pytree": ("Fixed",),
}
_MODULES = {f"jaxcode.{module}": names for module, names in _RELEASED.items()}


class _Filled:
    """Rows with their gaps filled, of which only the rows are needed."""


class _TrainingSet(Rows):
    """The rows of a `Fit` whose risk was yet to be measured."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        values = state["rows"]
        values = vars(values)["_rows"] if isinstance(values, _Filled) else values
        vars(self).update(vars(Rows(values).carrying(weights=state["shares"], mask=state["mask"])))


class _Deferred:
    """The risk of such a `Fit`, which calls it when it is loaded."""

    value: Any = None
    scheme: Scheme
    data: Rows

    def __call__(self) -> Any:
        return risk(self.scheme, self.data) if self.value is None else self.value


_STAND_INS: dict[str, dict[str, type]] = {
    "jaxcode._learning.result": {"_Deferred": _Deferred},
    "jaxcode._rows.training_set": {"TrainingSet": _TrainingSet},
    "jaxcode._rows.masks": {"Filled": _Filled},
}


class _GoneModules(MetaPathFinder, Loader):
    """Python asks this last, so it stands in only for modules and packages that no longer exist."""

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if any(f"{module}.".startswith(f"{fullname}.") for module in _MODULES):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        _lend_classes(module)


def _lend_classes(module: ModuleType) -> None:
    for name in _MODULES.get(module.__name__, ()):
        vars(module).setdefault(name.rpartition(".")[2], CLASSES[name])
    vars(module).update(_STAND_INS.get(module.__name__, {}))


def serve_released_modules() -> None:
    """Let `pickle` find each class where a release had it."""
    sys.meta_path.append(_GoneModules())
    for name in (_MODULES.keys() | _STAND_INS.keys()) & sys.modules.keys():
        _lend_classes(sys.modules[name])
