"""The calls that the fabric makes, against mocks with the installed cupy's own names."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from kvcluster.errors import TransferError
from kvcluster.memory.extents import Extent
from kvcluster.transport.nccl import cupy_fabric

MEMORY = SimpleNamespace(pointer=1000)


@pytest.fixture
def gpu(monkeypatch):
    import cupy

    raw, stream = (
        mock.Mock(spec=["send", "recv", "abort", "check_async_error"]),
        mock.Mock(spec=cupy.cuda.Stream),
    )
    gpu = SimpleNamespace(raw=raw, event=SimpleNamespace(done=True))
    stream.ptr, stream.record.return_value = 1, gpu.event
    monkeypatch.setattr(cupy.cuda, "Stream", lambda non_blocking: stream)
    monkeypatch.setattr(cupy_fabric, "on_gpu", lambda ordinal: contextlib.nullcontext())
    # NCCL's library need not be installed.
    nccl = mock.Mock(NcclCommunicator=lambda size, unique_id, rank: raw, NCCL_UINT8=1)
    monkeypatch.setattr(cupy_fabric, "_import_nccl", lambda: nccl)
    gpu.fabric = cupy_fabric.CupyFabric(0)
    gpu.fabric.allocate = lambda num_bytes: SimpleNamespace(pointer=0)
    gpu.fabric.checksums = mock.Mock()
    return gpu


@pytest.mark.parametrize(("rank", "order"), [(0, ["send", "recv"]), (1, ["recv", "send"])])
def test_a_join_warms_both_directions_in_matching_order(gpu, rank, order):
    gpu.fabric.join(b"id", rank)
    assert [name for name, *_ in gpu.raw.method_calls if name in order] == order
    assert gpu.raw.send.call_args.args[3] == 1 - rank


def test_a_peer_that_goes_silent_in_the_warm_up_is_aborted(gpu, monkeypatch):
    monkeypatch.setattr(cupy_fabric, "_WARM_UP_S", 0)
    gpu.event.done = False
    with pytest.raises(TransferError):
        gpu.fabric.join(b"id", 0)
    gpu.raw.abort.assert_called_once()


def test_a_long_transfer_is_fed_in_order_and_only_as_it_drains(gpu):
    communicator = gpu.fabric.join(b"id", 0)
    gpu.raw.reset_mock()
    gpu.event.done = False
    communicator.post(MEMORY, [Extent(16 * n, 8) for n in range(2000)], sending=False)
    assert not communicator.is_done()
    assert gpu.raw.recv.call_count == 256

    gpu.event.done = True
    assert any(communicator.is_done() for _ in range(20))
    posted = [call.args[:2] for call in gpu.raw.recv.call_args_list]
    assert posted == [(1000 + 16 * n, 8) for n in range(2000)]


def test_a_finished_stream_on_a_failed_link_is_not_delivery(gpu):
    communicator = gpu.fabric.join(b"id", 0)
    communicator.post(MEMORY, [Extent(0, 8)], sending=False)
    gpu.raw.check_async_error.side_effect = RuntimeError("remote process exited")
    with pytest.raises(RuntimeError, match="exited"):
        communicator.is_done()
