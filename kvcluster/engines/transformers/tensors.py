"""Three ways to tell tensors apart, from the cheapest to the surest."""

import hashlib
import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import torch

_NUM_SAMPLES = 16
_CHECKSUM_WORDS = 64
_CHUNK_BYTES = 32 << 20
_DIGEST_THREADS = 8


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether its elements are simply what its storage holds."""
    return type(tensor.detach()) is torch.Tensor and not tensor.is_meta


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """A few evenly spaced elements."""
    size = tensor.numel()
    if not tensor.is_contiguous():  # stay within its storage, in whatever order that is
        stored = tensor.untyped_storage().nbytes() // tensor.element_size()
        size = min(size, stored - int(tensor.storage_offset()))
    count = min(size, _NUM_SAMPLES)
    return tensor.as_strided((count,), (max(size - 1, 1) // max(count - 1, 1),))


def checksum(tensor: torch.Tensor) -> bytes:
    """Sums of all its bytes, taken on its device at the speed of memory."""
    words = as_bytes(tensor.detach())
    if len(words) % 8 == 0 and int(words.storage_offset()) % 8 == 0:
        words = words.view(torch.int64)
    # Many sums, since in a single one a rounding up and a rounding down would cancel.
    return words.view(-1, math.gcd(len(words), _CHECKSUM_WORDS)).sum(0).cpu().numpy().tobytes()


def digest_tensor(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
    for chunk in as_bytes(tensor.detach()).split(_CHUNK_BYTES):
        digest.update(chunk.cpu().numpy().data)
    return digest.hexdigest()


def digest_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    with ThreadPoolExecutor(_DIGEST_THREADS) as threads:
        return dict(zip(tensors, threads.map(digest_tensor, tensors.values()), strict=True))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)
