"""Learn coding schemes, encode with them, and bound their error on new data."""

import sys as _sys

from jaxcode import (
    bounds,
    datasets,
    decoders,
    extend,
    losses,
    plot,
    rate_distortion,
    sets,
    solvers,
    training,
    transport,
)
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.duality_gap import certify_encoding
from jaxcode._certificates.excess import certify_excess
from jaxcode._certificates.held_out.certify import certify
from jaxcode._certificates.held_out.conformal_threshold import error_threshold
from jaxcode._certificates.held_out.tail import certify_tail
from jaxcode._certificates.ladder import certify_learning
from jaxcode._certificates.paper_table import PaperBounds, paper_bounds
from jaxcode._certificates.training.certify import certify_training
from jaxcode._certificates.training.fit_certified import fit_certified
from jaxcode._certificates.transport import TransportCertificate, certify_transport
from jaxcode._compression.compress import compress, decompress
from jaxcode._compression.index import Index
from jaxcode._compression.search import Neighbours, search
from jaxcode._core.bracket import Bracket
from jaxcode._core.cache import enable_cache
from jaxcode._core.device import working_memory
from jaxcode._encoding.decode import decode
from jaxcode._encoding.encode import encode, risk
from jaxcode._encoding.inference import anomaly_scores, impute
from jaxcode._encoding.intervals import Posterior
from jaxcode._encoding.layer import LayerOutput, layer
from jaxcode._encoding.posterior import posterior
from jaxcode._encoding.result import Encoding
from jaxcode._learning.fit import fit
from jaxcode._learning.models.archetypes import archetypes
from jaxcode._learning.models.autodecoder import autodecoder
from jaxcode._learning.models.dictionary import dictionary
from jaxcode._learning.models.kmeans import kmeans
from jaxcode._learning.models.neural_field import neural_field
from jaxcode._learning.models.nmf import nmf
from jaxcode._learning.models.pca import pca
from jaxcode._learning.models.product_quantizer import product_quantizer
from jaxcode._learning.models.quantizer import quantizer
from jaxcode._learning.preparation import prepare
from jaxcode._learning.progress import Progress
from jaxcode._learning.result import Fit
from jaxcode._learning.risk_curve import RiskCurve, risk_curve
from jaxcode._prior import Prior
from jaxcode._rows.shards import shard
from jaxcode._scheme import Scheme
from jaxcode._signatures import unquote_annotations as _unquote_annotations
from jaxcode._storage.files import load, save
from jaxcode._storage.legacy import serve_released_modules as _serve_released_modules
from jaxcode.bounds._estimate import CoveringEstimate, estimate_covering
from jaxcode.pickles import name_classes as _name_classes
from jaxcode.solvers._status import Status

__all__ = [
    "Bracket",
    "Certificate",
    "CoveringEstimate",
    "Encoding",
    "Fit",
    "Index",
    "LayerOutput",
    "Neighbours",
    "PaperBounds",
    "Posterior",
    "Prior",
    "Progress",
    "RiskCurve",
    "Scheme",
    "Status",
    "TransportCertificate",
    "anomaly_scores",
    "archetypes",
    "autodecoder",
    "bounds",
    "certify",
    "certify_encoding",
    "certify_excess",
    "certify_learning",
    "certify_tail",
    "certify_training",
    "certify_transport",
    "compress",
    "datasets",
    "decode",
    "decoders",
    "decompress",
    "dictionary",
    "enable_cache",
    "encode",
    "error_threshold",
    "estimate_covering",
    "extend",
    "fit",
    "fit_certified",
    "impute",
    "kmeans",
    "layer",
    "load",
    "losses",
    "neural_field",
    "nmf",
    "paper_bounds",
    "pca",
    "plot",
    "posterior",
    "prepare",
    "product_quantizer",
    "quantizer",
    "rate_distortion",
    "risk",
    "risk_curve",
    "save",
    "search",
    "sets",
    "shard",
    "solvers",
    "training",
    "transport",
    "working_memory",
]

_name_classes(_sys.modules[__name__])
_serve_released_modules()
_unquote_annotations(_sys.modules[__name__])
