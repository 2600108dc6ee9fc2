"""Index addresses, which may hold a password."""

import re

_USERINFO = re.compile(r"^([^:/@]+://)?([^:]*:)?.*@", re.DOTALL)
_PASSWORD_PARAMETER = re.compile(r"(password=)[^&]*", re.IGNORECASE)


def redact(url: str) -> str:
    """The address with its password hidden, fit for logs, status and errors."""
    url = _PASSWORD_PARAMETER.sub(r"\1***", url)
    return _USERINFO.sub(lambda found: f"{found[1] or ''}{found[2] or ''}***@", url)


def with_scheme(address: str) -> str:
    """Reads a bare `host:port` as a Redis address."""
    address = address.strip()
    return address if "://" in address else f"redis://{address}"
