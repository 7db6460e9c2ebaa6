"""`encode` and `risk`: the problem that a solver is given, and what is made of its codes."""

from jaxcode._encoding.chunk import prepare
from jaxcode._encoding.decode import decode, decode_kept, decoding_width, is_lookup
from jaxcode._encoding.encode import encode, mean_error, rehearse_encoding, risk
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding, kept_codes

__all__ = [
    "Encoding",
    "Operator",
    "Problem",
    "decode",
    "decode_kept",
    "decoding_width",
    "encode",
    "is_lookup",
    "kept_codes",
    "mean_error",
    "prepare",
    "rehearse_encoding",
    "risk",
]
