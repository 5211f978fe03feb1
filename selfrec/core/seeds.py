"""Hashes, and seeds derived from a key, so that no draw depends on order or batching."""

import json

import numpy as np
import xxhash


def digest(content: object) -> str:
    """A short fingerprint of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def derive_seed(*key: object) -> int:
    # 63 bits, so that servers which take a signed integer accept it.
    return int(digest(key), 16) >> 1


def derive_rng(*key: object) -> np.random.Generator:
    return np.random.default_rng(derive_seed(*key))
