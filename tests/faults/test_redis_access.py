"""Passwords, TLS and the breaker, against real servers."""

import shutil
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster.errors import KVClusterError, UnavailableError
from kvcluster.index.opening import require_index
from kvcluster.index.redis.server import RedisServer
from tests.builders import eventually, fresh_request, kv_bytes, random_kv
from tests.in_process import InProcessCluster
from tests.redis_process import RedisProcess, free_port

PASSWORD = "hunter2"


@pytest.fixture
def tls(tmp_path):
    """A server with a password, its TLS address, and the option that trusts its certificate."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    certificate, key, port = tmp_path / "redis.crt", tmp_path / "redis.key", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = "-subj /CN=kvcluster-test -addext subjectAltName=IP:127.0.0.1"
    command = [*make.split(), *names.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    options = ["--requirepass", f"{PASSWORD}/@", "--tls-port", str(port)]
    options += ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with RedisProcess(tmp_path, *options) as server:
        yield server, f"rediss://:{PASSWORD}%2F%40@127.0.0.1:{port}", f"?ssl_ca_certs={certificate}"


def test_a_deployment_works_over_tls_and_never_shows_its_password(tls, caplog):
    server, url, trust = tls
    with InProcessCluster(url + trust) as shards:
        a, b = shards.attach("a", node=0), shards.attach("b", node=1)
        request, kv, loaded = fresh_request(65), random_kv(a, 64), b.empty_kv(64)
        assert a.save(request, kv) == b.load(request, loaded) == 64
        assert kv_bytes(loaded, 64) == kv_bytes(kv, 64)
        status = shards.status()
        server.stop()
        reason = shards.lookup(request).reason
        eventually(lambda: "cannot publish" in caplog.text)
        server.start()
        eventually(lambda: shards.lookup(request).tokens == 64)
    assert "rediss://:***@127.0.0.1" in reason
    assert PASSWORD not in f"{status} {reason} {caplog.text}"


def refusal(url):
    with pytest.raises(KVClusterError) as error:
        require_index(url, 10)
    assert PASSWORD not in str(error.value)
    return str(error.value)


def test_an_untrusted_certificate_or_a_mangled_address_is_refused(tls):
    _, url, trust = tls
    assert "certificate verify failed" in refusal(url)
    assert "No such file" in refusal(f"{url}{trust}.absent")
    assert "percent-encode" in refusal(url.replace("%2F", "/") + trust)


def test_a_server_that_quotes_the_password_back_does_not_leak_it(tmp_path):
    hidden = ["--rename-command", "HELLO", "", "--rename-command", "AUTH", ""]
    with RedisProcess(tmp_path, *hidden) as server:
        assert "unknown command" in refusal(server.url.replace("//", f"//:{PASSWORD}@"))


def test_one_caller_at_a_time_waits_for_a_frozen_server(tmp_path):
    with RedisProcess(tmp_path) as process:
        server, waiting, peak = RedisServer(process.url, 0.3), set(), []

        def ping():
            try:
                with server.guarded() as topology:
                    waiting.add(threading.get_ident())
                    peak.append(len(waiting))
                    try:
                        return topology.primaries()[0].ping()
                    finally:
                        waiting.remove(threading.get_ident())
            except UnavailableError:
                return False

        eventually(ping)
        process.process.send_signal(signal.SIGSTOP)
        eventually(lambda: not ping())
        peak.clear()
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(lambda _: eventually(lambda: ping() or peak), range(8)))
        assert max(peak) == 1
        process.process.send_signal(signal.SIGCONT)
        eventually(ping)
