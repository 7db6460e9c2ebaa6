"""Real data that ships with jaxcode."""

from jaxcode.datasets._digits import digits

__all__ = ["digits"]
