"""Formulas from numbers to numbers, and estimates of covering numbers from a sample.

Each bound fails with probability at most `delta` over `n` independent rows. They work under `jit`,
`vmap` and `grad`, and treat their arguments as those of `jaxcode.bounds.paper` do. R is the true
risk, R_n the training risk, and N(eps) the size of the least cover of radius eps.
"""

from jaxcode.bounds import paper
from jaxcode.bounds._covering import maurey_covering, volumetric_covering
from jaxcode.bounds._estimate import estimate_covering
from jaxcode.bounds._kl import description_length, kl_inverse, sample_compression
from jaxcode.bounds._network import network_covering
from jaxcode.bounds._planning import rows_needed
from jaxcode.bounds._uniform import dictionary_gap, kmeans_gap, one_step, subspace_gap, uniform_gap

__all__ = [
    "description_length",
    "dictionary_gap",
    "estimate_covering",
    "kl_inverse",
    "kmeans_gap",
    "maurey_covering",
    "network_covering",
    "one_step",
    "paper",
    "rows_needed",
    "sample_compression",
    "subspace_gap",
    "uniform_gap",
    "volumetric_covering",
]
