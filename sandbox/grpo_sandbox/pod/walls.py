"""Keeps commands off the network and away from process 1, whether or not NetworkPolicies are enforced.

Tests of a repository often start a server on localhost, so sockets cannot just be refused. A thread outside
the filter makes each TCP socket in the caller's place, bound to the loopback device. Undoing that takes
CAP_NET_RAW. UDP and IPv6 are refused, since each has a way to name another device.
"""

import errno
import os
import queue
import socket
import threading

from ..jail import linux, seccomp
from ..jail.bpf import ALLOW, ASK, DENY, NEW_LISTENER, argument, assemble, fail, if_among, if_any, install

# The calls of the x32 ABI have numbers of their own, which the rules would miss.
_X32 = 0x40000000
_SOCKET_KIND = 0xF
_NO_SUCH_FAMILY = fail(errno.EAFNOSUPPORT)


def _filter(sockets: bytes) -> bytes:
    rules = {
        "socket": sockets,
        "io_uring_setup": fail(errno.ENOSYS),
        # With a limit of no open files or no memory, process 1 would end, as if in an outage.
        "prlimit64": argument(0) + if_among((0,), ALLOW) + DENY,
    }
    return assemble(rules, if_any(_X32, fail(errno.ENOSYS)) + ALLOW)


def _local_or(internet: bytes) -> bytes:
    local = if_among((socket.AF_UNIX, socket.AF_NETLINK), ALLOW)
    return argument(0) + local + if_among((socket.AF_INET,), internet) + _NO_SUCH_FAMILY


def _loopback_socket(flags: int) -> socket.socket:
    made = socket.socket(socket.AF_INET, socket.SOCK_STREAM | flags & socket.SOCK_NONBLOCK)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    except OSError:
        made.close()
        raise
    return made


def _make_sockets(listeners: queue.SimpleQueue[int]) -> None:
    listener = listeners.get()
    while True:
        if not (question := seccomp.receive(listener)):
            continue
        _, kind, protocol, *_ = question.arguments
        if kind & _SOCKET_KIND != socket.SOCK_STREAM or protocol & 0xFFFFFFFF not in (0, socket.IPPROTO_TCP):
            seccomp.conclude(listener, question, errno.EACCES)
            continue
        try:
            with _loopback_socket(kind & socket.SOCK_NONBLOCK) as made:
                seccomp.give(listener, question, made.fileno(), kind & os.O_CLOEXEC)
        except OSError as error:
            seccomp.conclude(listener, question, error.errno or errno.EACCES)


def raise_walls(*, has_network: bool) -> None:
    """Around this thread, and all that it starts from now on."""
    linux.hide_memory()
    linux.call("prctl", linux.PR_SET_NO_NEW_PRIVS, 1)
    if has_network:
        install(_filter(ALLOW), 0)
        return
    listeners = queue.SimpleQueue[int]()
    threading.Thread(target=_make_sockets, args=[listeners], daemon=True).start()
    try:
        listeners.put(install(_filter(_local_or(ASK)), NEW_LISTENER))
    except OSError:
        # gVisor refers no calls, so there loopback goes too.
        install(_filter(_local_or(_NO_SUCH_FAMILY)), 0)
