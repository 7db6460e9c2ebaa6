"""Decoders: pure functions of one code."""

from jaxcode.decoders._blockwise import Blockwise
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._function import from_function
from jaxcode.decoders._linear import Linear
from jaxcode.decoders._mlp import MLP

__all__ = ["MLP", "Blockwise", "Decoder", "Linear", "from_function"]
