"""Every error that kvcluster raises on purpose. A miss is a value, never one of these."""


class KVClusterError(Exception):
    """The base of them all. The message is one line that names the cause."""


class ConfigError(KVClusterError, ValueError):
    """A config or an argument is wrong."""


class ModelError(KVClusterError, ValueError):
    """A model cannot be read, or caches something that we cannot describe."""


class RequestHashError(KVClusterError, ValueError):
    """A request cannot be keyed safely. `reason` is a short label for counters."""

    def __init__(self, message: str, reason: str = "invalid") -> None:
        super().__init__(message)
        self.reason = reason


class MismatchError(KVClusterError, ValueError):
    """Two sides disagree on a page geometry, a tensor shape or a protocol."""


class PoolError(KVClusterError, ValueError):
    """A pool does not fit, cannot be mapped, or was misused."""


class DiskError(KVClusterError):
    """A shard's disk cannot be used."""


class DeploymentError(KVClusterError):
    """A deployment cannot be started, found or stopped."""


class UnavailableError(KVClusterError):
    """Redis or a shard did not answer in time, or has restarted."""


class TransferError(KVClusterError):
    """Pages did not arrive intact. `reason` is a short label for counters."""

    def __init__(self, message: str, reason: str = "broken") -> None:
        super().__init__(message)
        self.reason = reason


class DeviceStuckError(TransferError):
    """A transfer could not be stopped, so the device may yet write to its destination."""


def one_line(error: BaseException) -> str:
    """Any exception as one line for a person."""
    text = " ".join(str(error).split())
    if isinstance(error, KVClusterError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
