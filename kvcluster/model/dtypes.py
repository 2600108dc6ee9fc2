"""Element types, by torch's names but without torch."""

from kvcluster.errors import ModelError

ELEMENT_BYTES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
_ALIASES = {
    "fp32": "float32",
    "float": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def dtype_name(dtype: object) -> str:
    """The canonical name of a torch dtype, or of any usual spelling of one."""
    name = str(dtype).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in ELEMENT_BYTES:
        raise ModelError(f"dtype {str(dtype)!r} is not one of {', '.join(ELEMENT_BYTES)}")
    return name
