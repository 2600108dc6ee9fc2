import contextlib
import threading

from msgspec import msgpack

from kvcluster.index.mail import MemoryMail, OpenMail
from kvcluster.metrics.counters import Counters
from kvcluster.protocol.commands import Answer, Envelope, Undrain
from kvcluster.shard import inbox
from tests.builders import eventually


def test_orders_past_the_limit_are_dropped_and_counted_until_there_is_room(monkeypatch):
    monkeypatch.setattr(inbox, "_MAX_COMMANDS", 2)
    mail, counters, resume = MemoryMail(), Counters(), threading.Event()
    envelope = b"shard", msgpack.encode(Envelope(Undrain(), b"scheduler"))

    def carry_out(_):
        resume.wait()
        return Answer(b"shard")

    with contextlib.ExitStack() as stack:
        opened = OpenMail(mail, lambda: None)
        stack.callback(inbox.Inbox(opened, b"shard", carry_out, counters).close)
        stack.callback(resume.set)
        mail.post([envelope] * 5)
        eventually(lambda: counters.snapshot() == {"failed_orders": 3})
        resume.set()
        for _ in range(2):
            eventually(lambda: mail.take(b"scheduler", 0.1))
        eventually(lambda: mail.post([envelope]) or mail.take(b"scheduler", 0.1))
