"""The names of keys in Redis. Braces keep keys in one slot of a cluster, as a script needs."""

INDEX_FORMAT_VERSION = 2
DEPLOYMENTS = f"kvcluster:{INDEX_FORMAT_VERSION}:deployments".encode()
FIRST_FORMAT_DEPLOYMENTS = b"kvcluster:1:deployments"


def membership_key(deployment: str, name: str) -> bytes:
    return f"kvcluster:{INDEX_FORMAT_VERSION}:{{{deployment}}}:{name}".encode()


def prefix_of(deployment: str, kind: str) -> bytes:
    """Begins keys that may lie anywhere."""
    return f"kvcluster:{INDEX_FORMAT_VERSION}:{deployment}:{kind}:".encode()
