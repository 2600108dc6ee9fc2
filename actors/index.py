"""The actor that hosts the in-memory index for a local cluster without Redis."""

import time

from kvcluster.index.interface import Index
from kvcluster.index.mail import Mail, MemoryMail, mail_socket
from kvcluster.index.memory import MemoryIndex
from kvcluster.rpc.calls import serve


class IndexActor:
    def __init__(self, socket: str) -> None:
        self._server = serve(socket, Index, MemoryIndex(time.monotonic))
        self._mail_server = serve(mail_socket(socket), Mail, MemoryMail())

    def ready(self) -> None:
        """Returns once the index is being served."""
