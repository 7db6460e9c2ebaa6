"""Formulas from numbers to numbers, which know nothing of schemes or data."""

from jaxcode.bounds import paper
from jaxcode.bounds._covering import maurey_covering, volumetric_covering
from jaxcode.bounds._network import network_covering

__all__ = ["maurey_covering", "network_covering", "paper", "volumetric_covering"]
