"""On PYTHONPATH, makes every Python process record and refuse traffic that leaves loopback."""

import ipaddress
import json
import os
import sys

ADDRESSED = {"socket.connect", "socket.sendto", "socket.sendmsg"}
LOOKUPS = {"socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"}


def record(event, target):
    with open(os.environ["AUDIT_LOG"], "a") as log:
        log.write(json.dumps({"pid": os.getpid(), "event": event, "target": target}) + "\n")


def is_loopback(host):
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def audit(event, arguments):
    if event in ADDRESSED and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in LOOKUPS and arguments[0] is not None:
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else str(host)
    if not is_loopback(host):
        record(event, host)
        raise OSError(f"{host} is not on loopback")


record("start", " ".join(sys.orig_argv)[:300])
sys.addaudithook(audit)
