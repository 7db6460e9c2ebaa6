"""The module names that pickles of released versions hold, as aliases of today's modules.

A pickle finds a class by its module's name. So when a class that users hold moves, its old
module is listed here.
"""

import importlib
import sys

_MOVED = {
    "_bracket": "_core.bracket",
    "_pytree": "_core.pytree",
    "_encoding.admm": "solvers",
    "_encoding.block_by_block": "solvers",
    "_encoding.closed_form": "solvers",
    "_encoding.exhaustive": "solvers",
    "_encoding.projected_gradient": "solvers",
    "_encoding.pursuit": "solvers",
    "_encoding.quasi_newton": "solvers",
    "_learning.training_set": "_rows.training_set",
    "_learning.descent": "_learning.gradient.descent",
    "_learning.relative_adam": "_learning.gradient.relative_adam",
    "_certificates.by_transport": "_certificates.transport",
}


def register_moved_modules() -> None:
    """Let `pickle` find each class under the module name that a release gave it."""
    for old, new in _MOVED.items():
        sys.modules[f"jaxcode.{old}"] = importlib.import_module(f"jaxcode.{new}")
