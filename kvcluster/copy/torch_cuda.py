"""All that the copies ask of torch about GPUs and streams."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from kvcluster.memory.gpus import visible_gpus


def ordinal_of(tensor: torch.Tensor) -> int | None:
    """Returns the number of the tensor's GPU, or None for one on the host."""
    return tensor.device.index if tensor.is_cuda else None


def empty(shape: Sequence[int], dtype: torch.dtype, ordinal: int | None) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu" if ordinal is None else f"cuda:{ordinal}")


def synchronize(ordinal: int | None) -> None:
    """Waits for this thread's stream on that GPU."""
    if ordinal is not None:
        torch.cuda.current_stream(ordinal).synchronize()


def current_gpu() -> str | None:
    """Returns the UUID of the GPU that torch is using in this thread."""
    return visible_gpus()[torch.cuda.current_device()] if torch.cuda.is_available() else None


def current_stream(ordinal: int) -> int:
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


def mark(ordinal: int | None) -> torch.cuda.Event | None:
    """Stands for the work that this thread has queued on the GPU so far."""
    return None if ordinal is None else torch.cuda.current_stream(ordinal).record_event()


def side_stream(
    ordinal: int | None, after: torch.cuda.Event | None
) -> AbstractContextManager[object]:
    """For another thread to enter. Its copies follow the work that `after` marks, and no later."""
    if ordinal is None:
        return nullcontext()
    # Torch hands out a few streams of each priority in turn, and an engine's are of the default.
    stream = torch.cuda.Stream(ordinal, priority=-1)
    if after is not None:
        stream.wait_event(after)
    return _on_stream(stream)


@contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    torch.cuda.set_device(stream.device)  # or a new thread would open a context on GPU 0
    with torch.cuda.stream(stream):
        yield
