"""No call changes the user's process."""

import subprocess
import sys

PROGRAM = """
import io, multiprocessing, threading, warnings
import jax, matplotlib, numpy as np
from matplotlib.figure import Figure
import jaxcode as jc

def state():
    return {
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads": threading.enumerate(),
        "filters": list(warnings.filters),
        "rcParams": dict(dict.items(matplotlib.rcParams)),
        "NumPy": np.geterr(),
        "JAX": {name: jax.config.values[name] for name in settings},
    }

settings = list(jax.config.values)
before = state()
rows = np.random.default_rng(0).random((30, 4), "f")
jc.kmeans(rows, 3, key=0, progress=False)
fit = jc.kmeans(rows, 3, key=0, progress=True)
jc.transport.sinkhorn(rows, rows + 1)
jc.plot.history({"$x^$": fit}, ax=Figure().subplots()).figure.savefig(io.BytesIO())
print([name for name, value in state().items() if value != before[name]])
"""


def test_training_transport_and_plots_leave_the_process_as_it_was():
    done = subprocess.run(
        [sys.executable, "-W", "error", "-c", PROGRAM], capture_output=True, text=True
    )
    assert done.stdout == "[]\n" and "training" in done.stderr, done.stderr
