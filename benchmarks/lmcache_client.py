"""The two adapters under LMCache's vLLM connector. They run in .venv-lmcache, through `Apart`."""

import itertools
from importlib import import_module

import torch

from benchmarks.race import BenchmarkError

_BLOCK = 16


class Client:
    """Stores one request from a paged cache, and then loads it into other blocks of that."""

    def __init__(self, port: int, mode: str, shape: tuple[int, int, int], num_pages: int) -> None:
        adapters = import_module("lmcache.integration.vllm.vllm_multi_process_adapter")
        codec = import_module("lmcache.v1.multiprocess.token_codec")
        url, context = f"tcp://127.0.0.1:{port}", import_module("zmq").Context.instance()
        common = (context, "benchmark", _BLOCK, adapters.ParallelStrategy(False, 1, 0, 1, 1, 1))
        extra = {"lmcache.mp.mp_transfer_mode": mode, "lmcache.mp.nonblocking_lookup_status": False}
        self._scheduler = adapters.LMCacheMPSchedulerAdapter([url], *common, extra_config=extra)
        self._worker = adapters.LMCacheMPWorkerAdapter(url, *common, extra_config=extra)
        layers, heads, head_dim = shape
        num_blocks = num_pages + num_pages // 4
        self._layers = [
            torch.zeros(2, num_blocks, _BLOCK, heads, head_dim, dtype=torch.bfloat16)
            for _ in range(layers)
        ]
        self._worker.register_kv_caches(
            {f"layer.{number}": each for number, each in enumerate(self._layers)},
            layout_hints={"kv_layout": "NHD"},
        )
        self._num_tokens = num_pages * _BLOCK
        self._tokens = codec.pack_token_ids(list(range(self._num_tokens)))
        source, self._ids = (torch.randperm(num_blocks)[:num_pages].tolist() for _ in range(2))
        store, self._retrieve = (
            adapters.LoadStoreOp(self._tokens, [ids], 0, self._num_tokens)
            for ids in (source, self._ids)
        )
        self._expected = [each.view(torch.int64).random_()[:, source] for each in self._layers]
        self._worker.submit_store_request("store", store, self._worker.create_recorded_event())
        if not self._worker.store_futures.pop("store").result():
            raise BenchmarkError("LMCache did not store the request")
        self._names = map(str, itertools.count())
        self._name = ""

    def prepare(self) -> None:
        for layer in self._layers:
            layer.zero_()
        self._name = next(self._names)

    def load(self) -> None:
        self._scheduler.maybe_submit_lookup_request(self._name, self._tokens)
        while (found := self._scheduler.check_lookup_result(self._name)) is None:
            pass
        if found != self._num_tokens:
            raise BenchmarkError(f"LMCache found {found} of {self._num_tokens} tokens")
        event = self._worker.create_recorded_event()
        self._worker.submit_retrieve_request(self._name, self._retrieve, event)
        self._worker.retrieve_futures.pop(self._name)[0].result()

    def is_correct(self) -> bool:
        self._scheduler.end_session(self._name)
        self._scheduler.cleanup_lookup_result(self._name)
        return all(
            torch.equal(layer.view(torch.int64)[:, self._ids], expected)
            for layer, expected in zip(self._layers, self._expected, strict=True)
        )

    def close(self) -> None:
        self._worker.shutdown()
        self._scheduler.shutdown()
        self._layers.clear()
