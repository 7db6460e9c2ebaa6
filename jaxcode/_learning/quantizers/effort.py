"""What each setting of `quantizer`'s dial spends."""

from typing import NamedTuple


class Effort(NamedTuple):
    """Limits on a quantizer's size and on its training.

    Attributes:
        rows: the most that training looks at.
        stages: the most that come before a trellis.
        lloyd_rounds: those of each new stage, and those of a product's blocks.
        refits: the most joint refits of the stages.
        beam: the solver's width.
        span: the symbols of 4 bits in a trellis's register. Each more takes 16 times as long.
        table_rounds: the most Lloyd rounds for a trellis's tables.
        rotations: the most updates of a product's rotation.
        network_steps: the most batches on which a network trains.
    """

    rows: int
    stages: int
    lloyd_rounds: int
    refits: int
    beam: int
    span: int
    table_rounds: int
    rotations: int
    network_steps: int


EFFORTS = {
    "fast": Effort(2**14, 2, 4, 0, 1, 2, 2, 4, 500),
    "balanced": Effort(2**16, 16, 6, 3, 4, 3, 4, 12, 3000),
    "thorough": Effort(2**18, 32, 20, 8, 16, 3, 12, 40, 12000),
}
