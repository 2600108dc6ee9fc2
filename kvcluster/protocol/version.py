"""The version of the records and of every call between clients and shards."""

from kvcluster.errors import MismatchError

PROTOCOL_VERSION = 3


def require_protocol(deployed: int) -> None:
    if deployed != PROTOCOL_VERSION:
        raise MismatchError(
            f"protocol is {deployed} in the deployment but {PROTOCOL_VERSION} here; "
            "install the same kvcluster version on both"
        )
