"""The margins, the allowance for rounding, and the verdict. All arithmetic is in float64."""

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

Rows = Float[np.ndarray, "rows d"]
Codes = Float[np.ndarray, "rows k"]
Atoms = Float[np.ndarray, "k d"]
Mask = Bool[np.ndarray, "rows d"] | None
PerRow = Float[np.ndarray, " rows"]

CONVEX = 1.01  # Times the optimum.
NONCONVEX = 1.02  # Times the peer's error.
NO_WORSE = 1.0
POLISH_GAIN = 0.02  # A row that a polish improves by more than this share had not converged.
NETWORK_SHARE = 0.01  # Fewer than this share of a network's rows may be so improved.

EPS = float(np.finfo(np.float32).eps)
# A long float32 sum rounds more than once. This enters the checks on reported numbers and on
# membership of a set, and never the comparison with a reference.
SUM_ROUNDINGS = 8


def float64(array: Any) -> np.ndarray:
    return np.asarray(array, np.float64)


def representable(array: Any) -> np.ndarray:
    """Float64 values that float32 holds exactly, so that both sides get the same problem."""
    return float64(np.asarray(array, np.float32))


class Residuals(NamedTuple):
    """What some codes leave of each row.

    Attributes:
        errors: the squared distance from the decoded code.
        rounding: how much of that float32 cannot resolve.
        misreport: how far from `errors` a value that was computed in float32 may lie.
    """

    errors: PerRow
    rounding: PerRow
    misreport: PerRow


def residuals(gaps: Rows, blur: Rows, slopes: PerRow) -> Residuals:
    """Errors and their allowances.

    An allowance adds the cost of displacing the outputs by `blur`, the noise in an error that is
    computed in float32, and the cost of rounding a code that lies against a constraint.

    Args:
        gaps: each row less its decoded code.
        blur: how far float32 moves each output, by rounding the code and by decoding it.
        slopes: the sum over the code's entries of |entry x derivative of the error|. At a minimum
            it is 0 unless a constraint binds.
    """
    errors = np.sum(gaps**2, 1)
    displaced = np.sum(blur**2, 1)
    noise = 2 * np.linalg.norm(gaps * blur, axis=1)
    worst = SUM_ROUNDINGS * blur
    misreport = np.sum(worst * (2 * np.abs(gaps) + worst), 1) + SUM_ROUNDINGS * EPS * errors
    return Residuals(errors, displaced + noise + EPS * slopes, misreport)


def linear_residuals(
    rows: Rows, codes: Codes, atoms: Atoms, bias: Any = 0.0, mask: Mask = None
) -> Residuals:
    """The residuals under the decoder `codes @ atoms + bias`."""
    seen = 1.0 if mask is None else mask
    gaps = seen * (rows - codes @ atoms - bias)
    blur = seen * EPS * (np.abs(codes) @ np.abs(atoms) + np.abs(bias))
    return residuals(gaps, blur, np.sum(np.abs(2 * gaps @ atoms.T * codes), 1))


def nonlinear_residuals(
    rows: Rows,
    codes: Codes,
    outputs: Rows,
    outputs_in_float32: Rows,
    jacobians: Float[np.ndarray, "rows d k"],
    mask: Mask = None,
) -> Residuals:
    """The residuals under any decoder, given its outputs and Jacobians at the codes."""
    seen = 1.0 if mask is None else mask
    gaps = seen * (rows - outputs)
    terms = jacobians * codes[:, None]
    blur = EPS / 2 * (np.abs(terms).sum(2) + np.abs(outputs))
    # Cancellation inside the decoder shows only when it is run.
    measured = np.nan_to_num(np.abs(outputs_in_float32 - outputs), nan=0, posinf=0)
    slopes = np.abs(2 * np.einsum("nd,ndk->nk", gaps, terms)).sum(1)
    return residuals(gaps, seen * np.maximum(blur, measured), slopes)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """jaxcode's error as a multiple of the reference's, and whatever else was wrong."""

    ratio: float
    margin: float
    faults: tuple[str, ...] = ()

    @property
    def missed(self) -> bool:
        return bool(self.faults) or not self.ratio <= self.margin


def compare(
    ours: Sequence[Residuals], theirs: Sequence[Residuals], margin: float, faults: Sequence[str]
) -> Verdict:
    """Compare the medians, over seeds, of the mean errors.

    The ratio is within the margin exactly when ours <= margin x theirs + rounding. The rounding
    is that of the reference's codes, so a bad answer cannot widen its own allowance.
    """
    errors = [run.errors.mean() for run in ours]
    error = statistics.median(errors) if np.isfinite(errors).all() else np.inf
    reference = statistics.median(
        run.errors.mean() + run.rounding.mean() / margin for run in theirs
    )
    if not np.isfinite(reference):
        raise ArithmeticError("the reference has no finite error")
    ratio = 1.0 if error == reference else error / max(reference, np.finfo(float).tiny)
    return Verdict(float(ratio), margin, tuple(dict.fromkeys(faults)))


def misreported_errors(reported: Any, found: Residuals) -> list[str]:
    """A fault if any row's reported error is not that of its code."""
    wrong = ~(np.abs(float64(reported) - found.errors) <= found.misreport)
    return [f"{wrong.sum()} reported errors are untrue"] if wrong.any() else []


def misreported_risk(reported: Any, found: Residuals) -> list[str]:
    """A fault if the reported risk is not the mean error of the codes."""
    risk = found.errors.mean()
    if abs(float(reported) - risk) <= found.misreport.mean():
        return []
    return [f"the reported risk is {float(reported):.6g}, and the true one {risk:.6g}"]


def false_convergence(
    converged: Any, found: Residuals, polished: Residuals, share: float = 0.0
) -> list[str]:
    """A fault if rows that were called converged can be improved, unless under `share` of them."""
    converged = np.asarray(converged)
    gains = found.errors - polished.errors - polished.rounding
    count = np.sum(converged & (gains > POLISH_GAIN * found.errors))
    if count == 0 or count < share * converged.sum():
        return []
    return [f"a polish improves {count} of {converged.sum()} converged rows"]
