import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster.index.mail import MAX_MESSAGES, Mail, MemoryMail, mail_socket, open_mail
from kvcluster.rpc.calls import serve


@pytest.fixture(params=["redis", "memory"])
def mail(request, redis_server):
    name = uuid.uuid4().hex
    with contextlib.ExitStack() as stack:
        url = redis_server.url
        if request.param == "memory":
            stack.callback(serve(mail_socket(name), Mail, MemoryMail()).close)
            url = f"memory://{name}"
        yield stack.enter_context(contextlib.closing(open_mail(url, name, 5))).mail


def test_a_box_gives_its_own_messages_once_and_in_order(mail):
    mail.post([(b"a", b"1"), (b"b", b"2"), (b"a", b"3")])
    assert [mail.take(b"a", 0) for _ in range(3)] == [b"1", b"3", None]
    assert mail.take(b"b", 0) == b"2"


def test_a_waiting_reader_gets_a_later_message(mail):
    with ThreadPoolExecutor(1) as thread:
        taken = thread.submit(lambda: next(filter(None, iter(lambda: mail.take(b"a", 1), 0))))
        mail.post([(b"a", b"late")])
        assert taken.result() == b"late"


def test_no_answer_is_dropped_however_many_shards_were_asked(mail):
    for number in range(MAX_MESSAGES + 5):
        mail.answer(b"a", b"%d" % number)
    assert mail.take(b"a", 0) == b"0"


def test_an_unread_box_is_bounded(mail):
    mail.post([(b"a", b"%d" % number) for number in range(MAX_MESSAGES + 5)])
    assert mail.take(b"a", 0) == b"5"
