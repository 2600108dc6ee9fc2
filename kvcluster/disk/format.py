"""The bytes of a slab's header and of its journal. docs/disk.md describes them.

Users keep these files across releases. That includes the fields of `Profile`, `Roll` and `Ledger`,
and tests/disk/test_fixtures.py reads a slab of every version.
"""

import struct
from collections.abc import Iterator
from functools import lru_cache

import msgspec
from msgspec import msgpack
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from kvcluster.errors import DiskError
from kvcluster.store.disk.ledger import Ledger
from kvcluster.store.disk.records import ALIGNMENT, CHECKSUM_BYTES, MAX_RECORD_PAGES, Record
from kvcluster.store.disk.roll_call import Roll
from kvcluster.store.profiles import Profile
from kvcluster.store.records import Origin

SLAB_FORMAT_VERSION = 1
HEADER_COPY_BYTES = 512 << 10
HEADER_BYTES = 2 * HEADER_COPY_BYTES

_HEADER_MAGIC, _ENTRY_MAGIC = b"KVCS", b"KVCJ"
_FRAME = struct.Struct("<4s8sI4s")
"""The magic, a checksum of the body, its length, and a checksum of that length. The body begins
with the version. The second checksum spares a reader hashing a long body at every false magic."""
_VERSION = struct.Struct("<H")
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Header(msgspec.Struct, frozen=True):
    slab: bytes
    """Random. It seeds the checksums of the journal, so that no other slab's fits."""
    generation: int
    roll: Roll
    ledger: Ledger


class _Entry(msgspec.Struct, frozen=True, array_like=True):
    position: int
    offset: int
    page_bytes: int
    keys: bytes
    checksums: bytes
    namespace: bytes
    weights: str
    lora: bytes | None
    salt: bytes | None
    profile: bytes


_HEADER, _ENTRY = msgpack.Decoder(Header), msgpack.Decoder(_Entry)
_encoded_profile = lru_cache(256)(msgpack.encode)
_decoded_profile = lru_cache(256)(msgpack.Decoder(Profile).decode)
_shared_origin = lru_cache(4096)(Origin)


def page_checksum(key: bytes, page: memoryview) -> bytes:
    return xxh3_64_digest(page, seed=xxh3_64_intdigest(key))


def encode_header(header: Header) -> bytes:
    if len(frame := _frame(_HEADER_MAGIC, b"", header)) > HEADER_COPY_BYTES:
        raise DiskError("the slab's header has outgrown its room; wipe the folder")
    return frame


def decode_header(data: bytes) -> Header | None:
    """Returns the newer of the two copies that are whole. Raises for a later release's."""
    headers = []
    for start in (0, HEADER_COPY_BYTES):
        if (body := _body_at(data, start, _HEADER_MAGIC, b"")) is None:
            continue
        if (version := _VERSION.unpack_from(body)[0]) != SLAB_FORMAT_VERSION:
            raise DiskError(
                f"its format is {version}, and this release reads {SLAB_FORMAT_VERSION}; "
                "upgrade kvcluster or wipe the folder"
            )
        try:
            headers.append(_HEADER.decode(body[_VERSION.size :]))
        except _UNREADABLE:
            continue
    return max(headers, key=lambda header: header.generation, default=None)


def encode_entry(slab: bytes, record: Record, position: int) -> bytes:
    """`position` is that of a ledger, all of whose entries the record has outlived."""
    origin = record.origin
    entry = _Entry(
        position,
        record.offset,
        record.page_bytes,
        record.joined_keys,
        record.checksums,
        origin.namespace,
        origin.weights,
        origin.lora,
        origin.salt,
        _encoded_profile(origin.profile),
    )
    return _frame(_ENTRY_MAGIC, slab, entry)


def decode_journal(slab: bytes, data: bytes) -> Iterator[tuple[Record, int]]:
    """Yields each whole entry's record and position, oldest first, and passes over the rest."""
    start = 0
    while (start := data.find(_ENTRY_MAGIC, start)) >= 0:
        body = _body_at(data, start, _ENTRY_MAGIC, slab)
        start += 1 if body is None else _FRAME.size + len(body)
        if body is not None and (found := _record_in(body)):
            yield found


def _record_in(body: memoryview) -> tuple[Record, int] | None:
    try:
        entry = _ENTRY.decode(body[_VERSION.size :])
        profile = _decoded_profile(entry.profile)
    except _UNREADABLE:
        return None
    num_pages, rest = divmod(len(entry.checksums), CHECKSUM_BYTES)
    is_sound = (
        _VERSION.unpack_from(body)[0] == SLAB_FORMAT_VERSION
        and 0 < num_pages <= min(MAX_RECORD_PAGES, len(entry.keys))
        and not (rest or len(entry.keys) % num_pages or entry.offset % ALIGNMENT)
        and entry.offset >= 0
        and entry.page_bytes > 0
        and max(entry.keys[:: len(entry.keys) // num_pages]) < len(profile.sub_pools)
    )
    if not is_sound:
        return None
    origin = _shared_origin(entry.namespace, entry.weights, entry.lora, entry.salt, profile)
    record = Record(entry.offset, entry.page_bytes, num_pages, entry.keys, origin, entry.checksums)
    return record, entry.position


def _frame(magic: bytes, seed: bytes, content: object) -> bytes:
    body = _VERSION.pack(SLAB_FORMAT_VERSION) + msgpack.encode(content)
    return (
        _FRAME.pack(magic, _checksum(seed, body), len(body), _length_check(seed, len(body))) + body
    )


def _body_at(data: bytes, start: int, magic: bytes, seed: bytes) -> memoryview | None:
    if start + _FRAME.size > len(data):
        return None
    found, checksum, length, length_check = _FRAME.unpack_from(data, start)
    body = memoryview(data)[start + _FRAME.size :][: min(length, HEADER_COPY_BYTES)]
    is_whole = (
        found == magic
        and len(body) == length >= _VERSION.size
        and length_check == _length_check(seed, length)
        and checksum == _checksum(seed, body)
    )
    return body if is_whole else None


def _length_check(seed: bytes, length: int) -> bytes:
    return _checksum(seed, length.to_bytes(4, "little"))[:4]


def _checksum(seed: bytes, body: bytes | memoryview) -> bytes:
    return xxh3_64_digest(body, seed=int.from_bytes(seed[:8], "little"))
