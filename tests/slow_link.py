"""A relay on loopback that carries a shard's TCP transfers at a set speed."""

import contextlib
import socket
import threading
import time

from kvcluster.rpc.sockets import Acceptor, hang_up

_CHUNK_BYTES = 64 << 10


class SlowLink:
    def __init__(self, shard):
        """Every pull from `shard` goes through it from now on."""
        self.bytes_per_s = None
        self._owner = shard.describe().tcp_address
        listener = socket.create_server(("127.0.0.1", 0))
        self._acceptor = Acceptor(listener, self._relay)
        shard._transports.tcp_server.address = listener.getsockname()
        shard.publisher.sync(wait=True, record_changed=True)

    def close(self):
        self._acceptor.close()

    def _relay(self, puller):
        with socket.create_connection(self._owner) as owner:
            threading.Thread(target=_pass_on, args=(puller, owner), daemon=True).start()
            while data := owner.recv(_CHUNK_BYTES):
                if speed := self.bytes_per_s:
                    time.sleep(len(data) / speed)
                puller.sendall(data)


def _pass_on(puller, owner):
    with contextlib.suppress(OSError):
        while data := puller.recv(_CHUNK_BYTES):
            owner.sendall(data)
    hang_up(owner)
