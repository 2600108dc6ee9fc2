"""Loads that land layer by layer, during the forward pass that reads them."""

import contextlib
from collections.abc import Mapping

from kvcluster.client.layer_load import LayerLoad
from kvcluster.client.worker import Worker
from kvcluster.copy.paged import PagedKV
from kvcluster.engines.vllm.log import logger
from kvcluster.engines.vllm.messages import Load
from kvcluster.errors import one_line


class LayerLoads:
    """Those of one step at a time."""

    def __init__(self, layer_numbers: Mapping[str, int], block_size: int) -> None:
        self._layer_numbers = layer_numbers
        self._block_size = block_size
        self._loads: list[tuple[Load, LayerLoad | None]] = []
        self._holds = contextlib.ExitStack()
        self._unawaited: set[str] = set()

    def start(self, worker: Worker | None, load: Load, kv: PagedKV) -> None:
        layers = None
        try:
            if worker:
                hit = self._holds.enter_context(worker.hold(load.request, max_tokens=load.stop))
                layers = hit.read_layers(kv, start=load.start) if hit.tokens == load.stop else None
        except Exception as error:
            logger.warning("kvcluster: a transfer failed: %s", one_line(error))
        self._loads.append((load, layers))
        self._unawaited = set(self._layer_numbers)

    def wait(self, name: str) -> None:
        if name in self._unawaited:
            self._unawaited.remove(name)
            for _, layers in self._loads:
                if layers:  # a failure is dealt with after the step, which must run regardless
                    layers.wait(self._layer_numbers[name])

    def finish(self) -> set[int]:
        """Returns the blocks of the loads that failed."""
        bad: set[int] = set()
        for load, layers in self._loads:
            # A layer that never asked may have been computed before its KV landed.
            if not (layers and layers.wait(max(self._layer_numbers.values()))) or self._unawaited:
                ids = load.block_ids[0][load.start // self._block_size :]
                bad.update(each for each in ids if each is not None)
        self._loads.clear()
        self._holds.close()
        return bad
