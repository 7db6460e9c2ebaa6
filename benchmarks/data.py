"""The benchmarks' data."""

import gzip
from pathlib import Path

import numpy as np
from jaxtyping import Float

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(folder: Path, part: str) -> Float[np.ndarray, "rows 784"]:
    """The "train" or "t10k" images of Fashion-MNIST (Zalando, MIT licence), divided by 255."""
    path = folder / f"{part}-images-idx3-ubyte.gz"
    if not path.exists():
        raise FileNotFoundError(
            f"Fashion-MNIST is missing: there is no {path}. Run `apt-get install "
            "dataset-fashion-mnist`, or download the image files from "
            "https://github.com/zalandoresearch/fashion-mnist and pass --fashion-mnist FOLDER."
        )
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16)
    return pixels.reshape(-1, 784) / np.float32(255)
