"""The parts of a quantizer: its stages, its trellises, its blocks and its network."""
