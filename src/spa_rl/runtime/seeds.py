"""Seeds that are the same in every process."""

import hashlib


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])
