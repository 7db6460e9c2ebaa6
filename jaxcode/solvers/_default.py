"""Choose a solver from a scheme's structure."""

from __future__ import annotations

from jaxcode._core import Scalar, public
from jaxcode._scheme import Scheme, check_scheme
from jaxcode._union import first_searched
from jaxcode.decoders._context import is_pointwise
from jaxcode.decoders._decoder import has_layers, is_block_diagonal
from jaxcode.solvers._admm import ADMM
from jaxcode.solvers._beam import Beam
from jaxcode.solvers._bfgs import QuasiNewton
from jaxcode.solvers._block_coordinate import BlockByBlock
from jaxcode.solvers._closed_form import ClosedForm
from jaxcode.solvers._curvature import WIDEST_FOR_MATRICES
from jaxcode.solvers._exhaustive import Exhaustive
from jaxcode.solvers._gauss_newton import Newton
from jaxcode.solvers._matching_pursuit import MatchingPursuit
from jaxcode.solvers._projected_gradient import ProjectedGradient
from jaxcode.solvers._quadratic_model import has_cheap_jacobian
from jaxcode.solvers._solver import FirstMethod, Solver, applies, objection_to, stopping_slack

_BEAM = Beam()
_FINITE: tuple[Solver, ...] = Exhaustive(), BlockByBlock()
_CLOSED_FORM = ClosedForm()
_PURSUIT = MatchingPursuit()
# With more atoms than coordinates, the gap only shrinks like the root of the excess error.
_ADMM, _OVERCOMPLETE_ADMM = ADMM(), ADMM(tolerance=1e-2)
_NEWTON = Newton()
# Near a saddle, which curves often have, the model promises little for a while.
_CURVE_FIT = Newton(max_steps=500, tolerance=2e-6)
_FIELD_FIT = Newton(tolerance=1e-3)
_LOCAL = QuasiNewton(), ProjectedGradient()


@public
def default(scheme: Scheme) -> Solver:
    """The solver that `encode` uses for this scheme when it is given none.

    Args:
        scheme: only its structure and sizes matter.

    Returns:
        The first of these that applies.

        1. `Beam`, `Exhaustive` or `BlockByBlock`. For a `Blockwise` decoder, the last comes first.
        2. `ClosedForm`, `ADMM` or `MatchingPursuit`. If codes are longer than rows, ADMM's
           tolerance is 0.01, since its duality gap then closes slowly.
        3. `Newton`, for a loss that is not squared error, to which only it and `Exhaustive` apply.
           It is also for a convex codebook with a decoder of your own that takes at most 64
           operations for each output, such as a fitted curve, or with a `Field`.
        4. `QuasiNewton` for codes of at most 64 entries, and `ProjectedGradient` for longer ones.

    >>> import jaxcode as jc
    >>> scheme = jc.Scheme(jc.sets.Ball(2), jc.decoders.MLP([2, 8, 5], key=0))
    >>> jc.solvers.default(scheme).replace(restarts=15)
    QuasiNewton(max_steps=500, tolerance=0.0003, restarts=15)
    """
    check_scheme(scheme)
    return default_with_admm(first_searched(scheme))


def default_with_admm(scheme: Scheme, **settings: Scalar) -> Solver:
    """The default solver, with these settings if that is ADMM. The others need none."""
    dim = scheme.codebook.dim
    admm = _OVERCOMPLETE_ADMM if dim > scheme.width else _ADMM
    order = (
        _BEAM,
        *(_FINITE[::-1] if is_block_diagonal(scheme.decoder) else _FINITE),
        _CLOSED_FORM,
        admm.replace(**settings) if settings else admm,
        _PURSUIT,
    )
    if special := next((solver for solver in order if applies(solver, scheme)), None):
        return special
    if not applies(descent := _LOCAL[dim > WIDEST_FOR_MATRICES], scheme):
        return _NEWTON
    if is_pointwise(scheme.decoder) and scheme.codebook.convex and dim <= WIDEST_FOR_MATRICES:
        return _FIELD_FIT
    # A network's curvature is much alike from code to code, so its average serves a descent well.
    curve = scheme.codebook.convex and not has_layers(scheme.decoder) and has_cheap_jacobian(scheme)
    return _CURVE_FIT if curve else descent


def rough_default(scheme: Scheme, **settings: Scalar) -> Solver:
    """The default solver with these settings and no checks, unless it is direct."""
    solver = default(scheme)
    return solver if stopping_slack(solver) is None else FirstMethod(solver.replace(**settings))


def chosen(scheme: Scheme, solver: Solver | None) -> Solver:
    """The user's solver, checked against the scheme, or else the default."""
    solver = default(scheme) if solver is None else solver
    if not isinstance(solver, Solver):
        raise ValueError(f"solver must be an instance of a jaxcode.solvers.Solver, not {solver!r}")
    if objection := objection_to(solver, first_searched(scheme)):
        raise ValueError(objection)
    return solver
