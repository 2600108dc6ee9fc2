import socket
import sys
from types import SimpleNamespace

import pytest

from kvcluster.cli.main import main
from tests.in_process import starting


@pytest.fixture
def dead_address():
    """A port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def start(redis_server):
    with starting(redis_server.url) as start:
        yield start


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `kvcluster` in this process, which saves starting Python."""

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["kvcluster", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code or 0, out=out, err=err)

    return command
