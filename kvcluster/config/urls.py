"""Index addresses, which may hold a password."""

import re
from urllib.parse import urlsplit

SENTINEL_SUFFIX = "+sentinel"

_USERINFO = re.compile(r"^([^:/@]+://)?([^:]*:)?.*@", re.DOTALL)
_PASSWORD_PARAMETER = re.compile(r"(password=)[^&]*", re.IGNORECASE)


def redact(url: str) -> str:
    """The address with its password hidden, fit for logs, status and errors."""
    url = _PASSWORD_PARAMETER.sub(r"\1***", url)
    return _USERINFO.sub(lambda found: f"{found[1] or ''}{found[2] or ''}***@", url)


def hosts_of(url: str) -> list[tuple[str, int]]:
    """Returns each host of a list with commas, and its port. Raises `ValueError` for a bad one."""
    parts = urlsplit(url)
    default_port = 26379 if parts.scheme.endswith(SENTINEL_SUFFIX) else 6379
    hosts = [urlsplit(f"//{each}") for each in parts.netloc.rpartition("@")[2].split(",")]
    if any(each.port == 0 for each in hosts):
        raise ValueError("port 0")
    return [
        (each.hostname or "localhost", each.port or default_port) for each in hosts if each.netloc
    ]


def with_scheme(address: str) -> str:
    """Reads a bare `host:port` as a Redis address."""
    address = address.strip()
    return address if "://" in address else f"redis://{address}"
