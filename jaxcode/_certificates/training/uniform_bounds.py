"""Certificates from bounds that hold for a whole class: subspaces, centres, atoms, networks."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxcode import bounds
from jaxcode._certificates.network_class import NetworkClass
from jaxcode._certificates.training.claims import Claim, Setting
from jaxcode._certificates.training.description_length.arithmetic_code import Unwritable
from jaxcode._certificates.training.description_length.prefix_code import write
from jaxcode._certificates.training.sample_compression import members_of
from jaxcode._core import FLOAT32_MARGIN, FLOAT64_MARGIN, LEAST_POSITIVE, in_float64, static_kernel
from jaxcode._scheme import Scheme, affine_parts
from jaxcode.decoders import Linear
from jaxcode.decoders._decoder import has_affine_form, is_built_in
from jaxcode.sets import Ball, Basis
from jaxcode.sets._domain import reach_of
from jaxcode.sets._set import structure
from jaxcode.solvers import Exhaustive
from jaxcode.solvers._solver import applies

_OFFSETS = 16  # A subspace's distance from the centre is rounded up to a 16th of the radius.
_BALLS = (
    ("radius",),
    ("low", "radius"),
    ("l1_radius",),
    ("radius", "nonzeros"),
    ("low", "radius", "nonzeros"),
)  # Their constraints.


def by_subspace(scheme: Scheme, setting: Setting) -> Iterator[Claim]:
    """For a linear decoder on a ball, which is widened until it binds for no row of the domain."""
    if not (structure(scheme.codebook).has_only("radius") and has_affine_form(scheme.decoder)):
        return
    weight, bias = (np.asarray(part, np.float64) for part in affine_parts(scheme))
    centre, radius = setting.ball()
    k = len(weight)
    _, gains, axes = np.linalg.svd(weight, full_matrices=False)
    if not gains[-1] > 1e-6 * gains[0] or radius == 0:
        return
    shift = bias - centre
    distance = np.linalg.norm(shift - axes.T @ (axes @ shift)) + 1e-7 * np.linalg.norm(shift)
    if (level := max(1, math.ceil(_OFFSETS * distance / radius))) > _OFFSETS:
        return
    # A row's best code is no longer than its distance from the bias, over the least gain.
    reach = (radius + np.linalg.norm(shift)) / gains[-1] * FLOAT32_MARGIN
    flat = scheme.replace(
        codebook=Ball(k, max(float(scheme.codebook.max_norm), reach)), domain=None
    )
    errors = setting.errors(flat)
    share = setting.delta / (_OFFSETS * k * (k + 1))
    with in_float64():
        offset = radius * level / _OFFSETS
        gap = float(
            bounds.subspace_gap(n=setting.n, delta=share, radius=radius, k=k, offset=offset)
        )
    certified = flat if scheme.domain is None else setting.projected(flat)
    upper = errors.with_rounding((errors.empirical + gap) * FLOAT64_MARGIN)
    yield Claim(upper, errors.empirical, certified, "subspace")


def by_centres(scheme: Scheme, setting: Setting) -> Iterator[Claim]:
    """For a finite codebook, whose members are pulled into the ball around the domain."""
    if not applies(Exhaustive(), scheme):
        return
    centre, radius = setting.ball()
    k = math.prod(scheme.codebook.sizes or ())
    radius *= 1.001
    with in_float64():
        share = setting.delta / (k * (k + 1))
        gap = float(bounds.kmeans_gap(n=setting.n, delta=share, radius=radius, k=k))
    if not 0 < gap < setting.to_beat:
        return
    points = np.asarray(members_of(scheme, setting.dtype), np.float64)
    lengths = np.linalg.norm(points - centre, axis=1, keepdims=True)
    pulled = centre + (points - centre) * radius / 1.001 / np.maximum(lengths, radius)
    points = np.where(lengths * FLOAT64_MARGIN > radius, pulled, points).astype(setting.dtype)
    if (np.linalg.norm(points - centre, axis=1) * FLOAT64_MARGIN <= radius).all():
        certified = Scheme(Basis(k), Linear(points), row_shape=scheme.decoded_shape or None)
        errors = setting.errors(certified)
        upper = errors.with_rounding((errors.empirical + gap) * FLOAT64_MARGIN)
        yield Claim(upper, errors.empirical, certified, "k-means")


def by_atoms(scheme: Scheme, setting: Setting) -> Iterator[Claim]:
    """For a linear decoder with no bias on a ball of some kind, as NMF and dictionaries have.

    The ball's radius only scales the atoms, so the class is that of its kind, k and reach.
    """
    form = structure(scheme.codebook)
    is_ball = any(form.has_only(*constraints) for constraints in _BALLS)
    if not (is_ball and has_affine_form(scheme.decoder)):
        return
    weight, bias = (np.asarray(part, np.float64) for part in affine_parts(scheme))
    with in_float64(setting.domain) as (domain,):
        _, radius = reach_of(domain, setting.dtype)
    reach = float(scheme.codebook.max_norm) * np.linalg.norm(weight, 2) * FLOAT32_MARGIN
    if bias.any() or not radius:
        return
    k = len(weight)
    doublings = math.ceil(math.log2(max(reach / radius, 1)))
    share = setting.delta / (len(_BALLS) * k * (k + 1) * (doublings + 1) * (doublings + 2))
    sizes = {"radius": radius, "k": k, "reach": radius * 2.0**doublings}
    with in_float64():
        delta = share if form.nonzeros is None else share / k
        gap = float(bounds.dictionary_gap(n=setting.n, delta=delta, **sizes))
    if gap < setting.to_beat:
        flat = scheme if scheme.domain is None else scheme.replace(domain=None)
        errors = setting.errors(flat)
        certified = flat if scheme.domain is None else setting.projected(flat)
        upper = errors.with_rounding((errors.empirical + gap) * FLOAT64_MARGIN)
        yield Claim(upper, errors.empirical, certified, "dictionary" if form.low is None else "NMF")


def by_covering(scheme: Scheme, setting: Setting) -> Iterator[Claim]:
    """For a built-in decoder, projected onto the domain: chaining and the one-step bound.

    The class is that of its architecture and its norms. The first is paid for by the bits of the
    scheme with all weights 0, and the second on a grid.
    """
    if not (is_built_in(scheme.decoder) and setting.domain.convex):
        return
    scheme = setting.projected(scheme)
    weights = scheme.decoder.trainable_weights()
    empty = scheme.replace(
        decoder=scheme.decoder.with_weights(jax.tree.map(np.zeros_like, weights))
    )
    try:
        bits = len(write(empty, setting.domain, most=1000))
    except Unwritable:
        return
    with in_float64(scheme) as (wide,):
        network = NetworkClass(wide, None)
        diameter, _ = reach_of(wide.domain, setting.dtype)
        limits = network.limits("spectral")
        arguments = network.covering_arguments(limits, l1=False)
    if (delta := setting.delta / 2 * limits.share * 2.0**-bits) < LEAST_POSITIVE or diameter == 0:
        return
    shape = tuple(arguments.pop("widths")), tuple(arguments.pop("parameters")), arguments.pop("l1")
    sample = {"n": float(setting.n), "delta": delta, "diameter": diameter}

    def upper(empirical: float) -> tuple[float, str]:
        with in_float64():
            chained, stepped = map(float, _by_covers(sample, empirical, arguments, shape))
        return min(
            (chained * FLOAT64_MARGIN, "chaining"), (stepped * FLOAT64_MARGIN, "one-step kl")
        )

    if upper(0.0)[0] < setting.to_beat:
        errors = setting.errors(scheme)
        value, method = upper(errors.empirical)
        yield Claim(errors.with_rounding(value), errors.empirical, scheme, method)


@static_kernel("shape")
def _by_covers(sample: Any, empirical: Array, arguments: Any, shape: Any) -> tuple[Array, Array]:
    widths, parameters, l1 = shape
    covering = functools.partial(
        bounds.network_covering, **arguments, widths=widths, parameters=parameters, l1=l1
    )
    return (
        empirical + bounds.uniform_gap(**sample, log_covering=covering),
        bounds.one_step(**sample, empirical=empirical, log_covering=covering),
    )
