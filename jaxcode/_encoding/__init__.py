"""`encode` and `risk`: the problem that a solver is given, and what is made of its codes."""

from jaxcode._encoding.chunk import Chunk, Shared, encode_chunk, prepare, solve_chunk
from jaxcode._encoding.decode import (
    about_origin,
    decode,
    decode_kept,
    decoding_width,
    is_lookup,
    output_type,
)
from jaxcode._encoding.encode import (
    encode,
    encoding_of,
    mean_error,
    risk,
    run_solver,
    solver_for,
)
from jaxcode._encoding.inference import scores_of
from jaxcode._encoding.intervals import Posterior
from jaxcode._encoding.layer import as_activations
from jaxcode._encoding.least_squares_form import extended_rows, least_squares_form
from jaxcode._encoding.one_by_one import encode_one_by_one
from jaxcode._encoding.operators import Operator
from jaxcode._encoding.problem import Problem
from jaxcode._encoding.result import Encoding, kept_codes, stored_codes
from jaxcode._encoding.sparse_rows import COUNTS_TOLERANCE

__all__ = [
    "COUNTS_TOLERANCE",
    "Chunk",
    "Encoding",
    "Operator",
    "Posterior",
    "Problem",
    "Shared",
    "about_origin",
    "as_activations",
    "decode",
    "decode_kept",
    "decoding_width",
    "encode",
    "encode_chunk",
    "encode_one_by_one",
    "encoding_of",
    "extended_rows",
    "is_lookup",
    "kept_codes",
    "least_squares_form",
    "mean_error",
    "output_type",
    "prepare",
    "risk",
    "run_solver",
    "scores_of",
    "solve_chunk",
    "solver_for",
    "stored_codes",
]
