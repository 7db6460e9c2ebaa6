"""The domain's centre as one more codeword, which caps the error of every row of the domain."""

import numpy as np

from jaxcode._certificates.errors import worst_error
from jaxcode._certificates.usefulness import one_point
from jaxcode._origin import origin_of
from jaxcode._rows import Rows
from jaxcode._scheme import Scheme
from jaxcode.sets import Set
from jaxcode.sets._domain import centre_of, domain_origin

WORTHWHILE = 0.99  # The centre is only added if it lowers the largest error to this share.


def centre_scheme(domain: Set, like: Scheme, rows: Rows) -> tuple[Scheme, float]:
    """The scheme that answers with the domain's centre, and its largest error on the domain."""
    origin = domain_origin(domain, rows)
    exact = origin is not None and origin_of(like) is not None
    centre = one_point(centre_of(domain), like, rows.dtype, exact=exact)
    searched = centre.replace(starts=np.ones((1, 1), rows.dtype))
    return centre, worst_error(searched, domain, rows.dtype, origin)
