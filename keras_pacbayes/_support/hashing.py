"""The digest that stored files rely on."""

import hashlib
from collections.abc import Sequence

import numpy as np


def digest(parts: Sequence[np.ndarray | str]) -> str:
    """SHA-256 of texts and arrays, the same on every back end."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            hasher.update(f"{len(part)}:{part}".encode("utf-8", "surrogatepass"))
            continue
        array = np.asarray(part)
        if array.dtype.kind in "iub":  # JAX holds 64-bit integers in 32 bits.
            array = array.astype("<i8")
        hasher.update(f"{array.shape}:".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()
