"""The classes that a saved file or a certificate's message may name."""

from jaxcode import decoders, losses, sets
from jaxcode._core import Pytree
from jaxcode._encoder import Encoder
from jaxcode._prior import Prior
from jaxcode._scheme import Scheme
from jaxcode._union import Tagged, Union
from jaxcode.decoders._trellis import Trellis

# A file holds a class's name and fields, and a message holds its place here. So only append.
CLASSES: tuple[type[Pytree], ...] = (
    Scheme,
    decoders.ConvLayer,
    decoders.Conv,
    decoders.MLP,
    decoders.Linear,
    decoders.Shallow,
    decoders.Blockwise,
    sets.Ball,
    sets.Box,
    sets.Basis,
    sets.Finite,
    sets.L1Ball,
    sets.Product,
    sets.NonnegativeBall,
    sets.Simplex,
    sets.SparseBall,
    sets.Sphere,
    Encoder,
    sets.Grid,
    decoders.Quantizer,
    Trellis,
    Prior,
    losses.Squared,
    losses.Huber,
    losses.Poisson,
    Tagged,
    Union,
    losses.Bernoulli,
    decoders.Field,
)
# Fields of a scheme that format 1 lacks, each with the first format to hold it. None is left out.
LATER_FIELDS = {"encoder": 2, "loss": 4, "prior": 4, "columns": 4}
BY_NAME = {kind.__name__: kind for kind in CLASSES}
