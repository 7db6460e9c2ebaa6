"""Learn coding schemes, encode with them, and bound their error on new data."""

from jaxcode import datasets, decoders, sets, solvers
from jaxcode._certificates.certificate import Certificate
from jaxcode._certificates.held_out import certify
from jaxcode._encoding.encode import encode, risk
from jaxcode._encoding.result import Encoding, Status
from jaxcode._learning.autodecoder import autodecoder
from jaxcode._learning.fit import fit
from jaxcode._learning.progress import Progress
from jaxcode._learning.result import Fit
from jaxcode._scheme import Scheme, decode
from jaxcode._storage.files import load, save

__all__ = [
    "Certificate",
    "Encoding",
    "Fit",
    "Progress",
    "Scheme",
    "Status",
    "autodecoder",
    "certify",
    "datasets",
    "decode",
    "decoders",
    "encode",
    "fit",
    "load",
    "risk",
    "save",
    "sets",
    "solvers",
]
