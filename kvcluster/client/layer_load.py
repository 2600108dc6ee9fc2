"""A load that lands layer by layer, ahead of the compute that uses it."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvcluster.copy.torch_cuda import mark, side_stream
from kvcluster.errors import MismatchError


class LayerLoad:
    """`Hit.read_layers` makes one. It copies on its own thread, and on a GPU its own stream."""

    def __init__(
        self, tokens: int, num_layers: int, gpu: int | None, land: Callable[[int], bool]
    ) -> None:
        self.tokens = tokens
        self._num_layers = num_layers
        self._changed = threading.Condition()
        self._num_landed = 0
        self._has_ended = False
        stream = side_stream(gpu, after=mark(gpu))
        self._thread = threading.Thread(
            target=self._run, args=(stream, land), name="kvcluster-layers", daemon=True
        )
        self._thread.start()

    def wait(self, layer: int) -> bool:
        """True once this layer and all before it are copied and validated.

        After False, discard what was computed from this load, save none of it, and start over.
        """
        if not 0 <= layer < self._num_layers:
            raise MismatchError(f"layer {layer} is not one of this rank's {self._num_layers}")
        with self._changed:
            self._changed.wait_for(lambda: self._num_landed > layer or self._has_ended)
            return self._num_landed > layer

    def _stop(self) -> None:
        """Nothing is written after it returns."""
        with self._changed:
            self._has_ended = True
        self._thread.join()

    def _run(self, stream: AbstractContextManager[object], land: Callable[[int], bool]) -> None:
        try:
            with stream:
                while (
                    self._num_landed < self._num_layers
                    and not self._has_ended
                    and land(self._num_landed)
                ):
                    with self._changed:
                        self._num_landed += 1
                        self._changed.notify_all()
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()
