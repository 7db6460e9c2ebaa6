"""The benchmarks' data."""

import gzip
import importlib.metadata
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors.numpy import load_file

import jaxcode as jc

Images = Float[np.ndarray, "rows 784"]
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(folder: Path) -> tuple[Images, Images]:
    """The training and test images of Fashion-MNIST (Zalando, MIT licence), divided by 255."""
    return _images(folder, "train"), _images(folder, "t10k")


def large_digits() -> tuple[Images, Images]:
    """1,024 and 256 of the UCI digits, enlarged to 28 x 28, to stand in for Fashion-MNIST."""
    digits = np.random.default_rng(0).permutation(jc.datasets.digits())
    rows = np.pad(digits.repeat(3, 1).repeat(3, 2), [(0, 0), (2, 2), (2, 2)]).reshape(-1, 784)
    return rows[:1024], rows[-256:]


def _images(folder: Path, part: str) -> Images:
    path = folder / f"{part}-images-idx3-ubyte.gz"
    if not path.exists():
        raise FileNotFoundError(
            f"Fashion-MNIST is missing: there is no {path}. Run `apt-get install "
            "dataset-fashion-mnist`, or download the image files from "
            "https://github.com/zalandoresearch/fashion-mnist and pass --fashion-mnist FOLDER."
        )
    pixels = np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=16)
    return pixels.reshape(-1, 784) / np.float32(255)


def patches(count: int, seed: int) -> Float[np.ndarray, "count 64"]:
    """8 x 8 grey patches of scikit-learn's photographs: centred, not flat, and of unit norm."""
    from sklearn.datasets import load_sample_images

    grey = np.stack(load_sample_images().images).mean(3) / 255
    windows = np.lib.stride_tricks.sliding_window_view(grey, (8, 8), (1, 2))
    places = np.random.default_rng(seed).integers(windows.shape[:3], size=(3 * count, 3))
    rows = windows[*places.T].reshape(-1, 64)
    rows = rows - rows.mean(1, keepdims=True)
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    textured = np.flatnonzero(norms > 0.1)[:count]
    return (rows[textured] / norms[textured]).astype(np.float32)


def token_embeddings() -> Float[np.ndarray, "32000 256"]:
    """The token embeddings in the `wordllama` wheel (MIT licence), shuffled."""
    wheel = importlib.metadata.distribution("wordllama")
    tensors = load_file(str(wheel.locate_file("wordllama/weights/l2_supercat_256.safetensors")))
    return np.random.default_rng(0).permutation(tensors["embedding.weight"]).astype(np.float32)
