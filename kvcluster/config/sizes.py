"""Byte sizes as people write and read them."""

from pydantic import ByteSize, TypeAdapter, ValidationError

from kvcluster.errors import ConfigError

_BYTE_SIZE = TypeAdapter(ByteSize)


def parse_size(value: object) -> int:
    """Bytes from a number or from text such as `8GB` (powers of 1000) or `8 GiB` (of 1024)."""
    problem = ConfigError(f"{value!r} is not a size; write it like 512MiB or 8GB")
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise problem
    text = str(value).strip()
    if text[-1:].isalpha() and text[-1] not in "bB":
        text += "B"  # 8G and 8Gi, as Kubernetes writes them
    number, unit = text.rstrip("BbEeGgIiKkMmPpTt"), text.lstrip("0123456789. ")
    # pydantic matches only a prefix of the text, and would read "1,5GB" as one byte.
    if number + unit != text:
        raise problem
    try:
        return int(_BYTE_SIZE.validate_python(text))
    except (ValidationError, OverflowError):
        raise problem from None


def format_size(num_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(num_bytes) < 1024:
            return f"{num_bytes:.4g} {unit}"
        num_bytes /= 1024
    return f"{num_bytes:.4g} TiB"
