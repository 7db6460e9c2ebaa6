"""Decoders: pure functions of one code."""

from jaxcode.decoders._activations import ACTIVATIONS
from jaxcode.decoders._blockwise import Blockwise
from jaxcode.decoders._conv import Conv
from jaxcode.decoders._conv_layer import ConvLayer
from jaxcode.decoders._decoder import Decoder
from jaxcode.decoders._field import Field
from jaxcode.decoders._flax import from_flax
from jaxcode.decoders._function import from_function
from jaxcode.decoders._linear import Linear
from jaxcode.decoders._mlp import MLP
from jaxcode.decoders._norms import Norms
from jaxcode.decoders._quantizer import Quantizer
from jaxcode.decoders._shallow import Shallow

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Blockwise",
    "Conv",
    "ConvLayer",
    "Decoder",
    "Field",
    "Linear",
    "Norms",
    "Quantizer",
    "Shallow",
    "from_flax",
    "from_function",
]
