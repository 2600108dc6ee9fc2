"""A page's checksum is seeded by its key, so the right bytes under the wrong key fail too."""

import xxhash


def key_seed(key: bytes) -> int:
    return xxhash.xxh3_64_intdigest(key)


def checksum(key: bytes, page: memoryview) -> int:
    return xxhash.xxh3_64_intdigest(page, key_seed(key))
