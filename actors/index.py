"""The actor that hosts the in-memory index for a local cluster without Redis."""

from kvcluster.index.mail import Mail, MemoryMail, mail_socket
from kvcluster.index.opening import serve_index
from kvcluster.rpc.calls import serve


class IndexActor:
    def __init__(self, socket: str) -> None:
        self._servers = serve_index(socket)
        self._mail_server = serve(mail_socket(socket), Mail, MemoryMail())

    def ready(self) -> None:
        """Returns once the index is being served."""
