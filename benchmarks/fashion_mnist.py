"""Fashion-MNIST (Zalando SE, MIT licence): Debian's dataset-fashion-mnist, or $FASHION_MNIST."""

import gzip
import os
from pathlib import Path

import numpy as np

_DEBIAN_PATH = "/usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz"


def load_images():
    """The 60,000 training images, as float32 rows from 0 to 1."""
    content = gzip.decompress(Path(os.environ.get("FASHION_MNIST", _DEBIAN_PATH)).read_bytes())
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 784) / np.float32(255)
