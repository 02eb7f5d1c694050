"""Answers each HTTP request that would change something on a server, and does not send it.

This works on sockets, so it holds for every client that is written in Python, with TLS or without.
"""

from __future__ import annotations

import contextlib
import functools
import io
import re
import socket
import ssl
import weakref
from typing import Callable, Iterable, Sequence, Union

from trainspec.watch.recorders.patching import Call
from trainspec.watch.recorders.publishing.programs import log_held_back, refusal
from trainspec.watch.recorders.watcher import Watcher

Stream = Union[socket.socket, ssl.SSLObject]
_CHANGE = re.compile(rb"(POST|PUT|PATCH|DELETE) (?:\w+://[^/ ]*)?([^? ]*)\S* HTTP/1\.[01]\r\n")
_HOST = re.compile(rb"\r\nhost: *([^\r]*)", re.I)
# Downloads need these: a login, or a listing.
_READS = re.compile(rb"/(token|paths-info/.*|validate-yaml|git-upload-pack)$|:generateAccessToken$")
_LOGIN_HOSTS = re.compile(rb"sts\.(.*\.)?amazonaws\.com")
_SQL_COMMENTS = rb"(\s|/\*([^*]|\*(?!/))*\*/|--[^\n]*\n)*"
_SQL_WRITE = _SQL_COMMENTS + rb"(INSERT|REPLACE|UPDATE|DELETE|MERGE|CREATE|ALTER|DROP|TRUNCATE|RENAME)\s"
_REDIS_READ = (
    rb"(HELLO|AUTH|SELECT|PING|CLIENT|INFO|MULTI|EXEC|EXISTS|TYPE|P?TTL|DBSIZE|H?KEYS|HVALS|LINDEX|H?M?GET|HGETALL"
    rb"|\w*(SCAN|LEN|CARD|RANGE|MEMBERS?|SCORE))\r\n"
)
# How a message that changes something begins, in each protocol whose answer cannot be made up.
_OTHER_PROTOCOLS = {
    "an upload by FTP, or a mail": rb"(STOR|APPE|DELE|MAIL FROM:) ?[ -~]*\r\n$",
    "a connection over SSH": rb"SSH-2\.0-",
    "a write to MySQL": rb"...\0[\x03\x16](\0\x01)?" + _SQL_WRITE,
    "a write to PostgreSQL": rb"(Q....|P....\w*\0)" + _SQL_WRITE,
    "a write to MongoDB": rb".{12}\xdd\x07\0\0.{9}\x02(insert|update|delete|findAndModify|drop)\0",
    "a write to Redis": rb"\*\d+\r\n(.*\r\n\*\d+\r\n)?\$\d+\r\n(?!%s)" % _REDIS_READ,
}
_WRITES = {what: re.compile(pattern, re.I | re.S) for what, pattern in _OTHER_PROTOCOLS.items()}
_HEAD_BYTES = 8192
# What each stream that has been cut off has yet to read.
_answers: weakref.WeakKeyDictionary[Stream, io.BytesIO] = weakref.WeakKeyDictionary()


def install(watcher: Watcher) -> None:
    log = watcher.config.held_back
    for holder, names in ((socket.socket, "send sendall"), (ssl.SSLSocket, "send write"), (ssl.SSLObject, "write")):
        for name in names.split():
            watcher.patch(holder, name, functools.partial(_send, log))
    watcher.patch(socket.socket, "sendmsg", functools.partial(_send_parts, log))
    watcher.patch(socket.socket, "recv", _read)
    watcher.patch(socket.socket, "recv_into", _read_into)
    for secure in (ssl.SSLSocket, ssl.SSLObject):
        watcher.patch(secure, "read", _read)
    watcher.patch(ssl.SSLContext, "set_alpn_protocols", _without_http2)


def _without_http2(offer: Callable[..., None], context: ssl.SSLContext, alpn_protocols: Sequence[str]) -> None:
    """Its requests are compressed, so they cannot be told apart."""
    offer(context, [name for name in alpn_protocols if name != "h2"] or ["http/1.1"])


def _send(log: str, send: Callable[..., int], stream: Stream, data: bytes, *args: int, **kwargs: int) -> int:
    return memoryview(data).nbytes if _is_held(log, stream, data) else send(stream, data, *args, **kwargs)


def _send_parts(log: str, send: Callable[..., int], stream: Stream, buffers: Iterable[bytes], *args: object) -> int:
    parts = list(buffers)
    if parts and _is_held(log, stream, parts[0]):
        return sum(memoryview(part).nbytes for part in parts)
    return send(stream, parts, *args)


def _is_held(log: str, stream: Stream, data: bytes) -> bool:
    if stream in _answers:
        return True
    view = memoryview(data)
    head = bytes(view.cast("B")[:_HEAD_BYTES]) if view.nbytes and view.c_contiguous else b""
    for what, pattern in _WRITES.items():
        if pattern.match(head):
            raise refusal(log, what)
    request, found = _CHANGE.match(head), _HOST.search(head)
    host = found[1] if found else b""
    if not request or (request[1] == b"POST" and (_READS.search(request[2]) or _LOGIN_HOSTS.match(host))):
        return False
    # Without the path, which may hold a token.
    log_held_back(log, f"{request[1].decode()} to {host.decode(errors='replace')}")
    # S3's clients want XML, and most others JSON.
    body = b"<Result><UploadId>0</UploadId></Result>" if b"\r\nx-amz-" in head.lower() else b"{}"
    answer = b'HTTP/1.1 200 OK\r\nConnection: close\r\nETag: "0"\r\nContent-Length: %d\r\n\r\n%s' % (len(body), body)
    _answers[stream] = io.BytesIO(answer)
    # Hanging up makes the socket readable, which wakes a client that waits for it.
    with contextlib.suppress(OSError):
        if isinstance(stream, ssl.SSLObject):
            stream.unwrap()
        else:
            socket.socket.shutdown(stream, socket.SHUT_RDWR)
    return True


def _read(read: Callable[..., bytes | int], stream: Stream, *args: object, **kwargs: object) -> bytes | int:
    if stream not in _answers:
        return read(stream, *args, **kwargs)
    size, buffer = Call(args, kwargs).get(0, "len", 1024), Call(args, kwargs).get(1, "buffer")
    if isinstance(buffer, (bytearray, memoryview)):
        return _answers[stream].readinto(memoryview(buffer)[: size or None])
    return _answers[stream].read(size)


def _read_into(read: Callable[..., int], stream: Stream, buffer: bytearray, nbytes: int = 0, flags: int = 0) -> int:
    if stream not in _answers:
        return read(stream, buffer, nbytes, flags)
    return _answers[stream].readinto(memoryview(buffer)[: nbytes or None])
