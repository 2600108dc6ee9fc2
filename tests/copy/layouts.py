"""Engine tensors in the layouts that engines use, and what a page of them must hold."""

import numpy as np
import torch

LAYOUTS = ["token_major", "head_major", "interleaved", "padded_heads", "misaligned"]


def noise(num_bytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, num_bytes, np.uint8)


def engine_plane(layout, shape, dtype, seed=0, device="cpu"):
    """A `(blocks, tokens, heads, width)` view of random bytes, and all the bytes under it."""
    blocks, tokens, heads, width = shape
    count = blocks * tokens * heads * width
    raw = torch.from_numpy(noise((2 * count + 16) * dtype.itemsize, seed)).to(device, copy=True)
    flat = raw.view(dtype)
    twice = flat[: 2 * count]
    views = {
        "token_major": flat[:count].view(shape),
        "head_major": flat[:count].view(blocks, heads, tokens, width).transpose(1, 2),
        "interleaved": twice.view(blocks, 2, tokens, heads, width)[:, 1],
        "padded_heads": twice.view(blocks, tokens, heads, 2 * width)[..., :width],
        "misaligned": flat[1 : count + 1].view(shape),
        "strided_last": flat[:count].view(blocks, tokens, width, heads).transpose(2, 3),
    }
    return views[layout], raw


def block_addresses(plane, block):
    """Where a block's bytes lie in the storage, in page order. From the strides alone."""
    elements = plane.storage_offset() + block * plane.stride(0)
    for size, stride in zip(plane.shape[1:], plane.stride()[1:], strict=True):
        elements = np.add.outer(elements, np.arange(size) * stride)
    return np.add.outer(elements * plane.element_size(), np.arange(plane.element_size())).ravel()


def check_copy(copy, pool, layout, dtype, shapes, pages, blocks, to_pool):
    """`copy` must move the right bytes, and change no other byte on either side."""
    planes, raws = zip(
        *(engine_plane(layout, shape, dtype, seed) for seed, shape in enumerate(shapes, 1)),
        strict=True,
    )
    pool[:] = noise(len(pool))
    offsets = [page * sum(plane[0].nbytes for plane in planes) for page in pages]
    expected_pool, expected_raws = pool.copy(), [raw.numpy().copy() for raw in raws]
    for at, block in zip(offsets, blocks, strict=True):
        for plane, raw in zip(planes, expected_raws, strict=True):
            addresses = block_addresses(plane, block)
            if to_pool:
                expected_pool[at : at + len(addresses)] = raw[addresses]
            else:
                raw[addresses] = expected_pool[at : at + len(addresses)]
            at += len(addresses)

    copy(planes, offsets, blocks, to_pool)

    assert np.array_equal(pool, expected_pool)
    for raw, expected in zip(raws, expected_raws, strict=True):
        assert np.array_equal(raw.numpy(), expected)


def reference_checksum(seed, page):
    """What the checksum kernel must give."""

    def mix(x):
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        return x ^ (x >> 31)

    words = page.astype(np.uint64) if len(page) % 8 else page.view(np.uint64)
    return int(mix(words ^ mix(np.arange(len(words), dtype=np.uint64) + seed)).sum())
