"""Learn coding schemes, encode with them, and bound their error on new data."""

from jaxcode import (
    bounds,
    datasets,
    decoders,
    plot,
    rate_distortion,
    sets,
    solvers,
    training,
    transport,
)
from jaxcode._bracket import Bracket
from jaxcode._certificates.by_transport import TransportCertificate, certify_transport
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.covering_estimate import CoveringEstimate, estimate_covering
from jaxcode._certificates.fit_certified import fit_certified
from jaxcode._certificates.from_training import certify_training
from jaxcode._certificates.held_out import certify
from jaxcode._certificates.of_encoding import certify_encoding
from jaxcode._certificates.paper_table import PaperBounds, paper_bounds
from jaxcode._certificates.threshold import error_threshold
from jaxcode._encoding.encode import encode, risk
from jaxcode._encoding.result import Encoding, Status
from jaxcode._learning.archetypes import archetypes
from jaxcode._learning.autodecoder import autodecoder
from jaxcode._learning.dictionary import dictionary
from jaxcode._learning.fit import fit
from jaxcode._learning.kmeans import kmeans
from jaxcode._learning.nmf import nmf
from jaxcode._learning.pca import pca
from jaxcode._learning.product_quantizer import product_quantizer
from jaxcode._learning.progress import Progress
from jaxcode._learning.result import Fit
from jaxcode._rows.shards import shard
from jaxcode._scheme import Scheme, decode
from jaxcode._storage.files import load, save

__all__ = [
    "Bracket",
    "Certificate",
    "CoveringEstimate",
    "Encoding",
    "Fit",
    "PaperBounds",
    "Progress",
    "Scheme",
    "Status",
    "TransportCertificate",
    "archetypes",
    "autodecoder",
    "bounds",
    "certify",
    "certify_encoding",
    "certify_training",
    "certify_transport",
    "datasets",
    "decode",
    "decoders",
    "dictionary",
    "encode",
    "error_threshold",
    "estimate_covering",
    "fit",
    "fit_certified",
    "kmeans",
    "load",
    "nmf",
    "paper_bounds",
    "pca",
    "plot",
    "product_quantizer",
    "rate_distortion",
    "risk",
    "save",
    "sets",
    "shard",
    "solvers",
    "training",
    "transport",
]
