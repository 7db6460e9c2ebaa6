"""The factors by which a proof's numbers are moved to their safe side, past their own rounding.

An upper bound is multiplied by a margin, and a lower bound is divided by it. `numerics.widen` does
the same for arrays in the working type.
"""

# One float64 operation rounds by 1.1e-16, so this covers sums of a few million terms.
FLOAT64_MARGIN = 1 + 1e-9
# This covers a few thousand roundings: a logarithm, or a short formula.
FORMULA_MARGIN = 1 + 1e-12
# This covers about a hundred roundings in float32, for a number that may pass through that type.
FLOAT32_MARGIN = 1 + 1e-5
# The least radius or share of delta that is used. Under it, float64 begins to lose digits.
LEAST_POSITIVE = 1e-300
