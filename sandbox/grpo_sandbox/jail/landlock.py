"""Landlock: which files a program may open.

Only the first ABI is needed. What later ones add (truncation, TCP, device ioctls, signals and abstract
sockets) the seccomp filters deny as well, so there it is a second lock.
"""

import os
import stat
import struct
from collections.abc import Iterable

from .linux import call

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _REMOVE_DIR, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_DIR, _MAKE_REG, _REFER, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14
_MAKE_FIFO, _MAKE_SYM = 1 << 10, 1 << 12

_READ = _EXECUTE | _READ_FILE | _READ_DIR
_WRITE = _WRITE_FILE | _REMOVE_DIR | _REMOVE_FILE | _MAKE_DIR | _MAKE_REG | _REFER | _TRUNCATE
_ON_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

_FILE_RIGHTS_BY_ABI = {1: 13, 2: 14, 3: 15, 4: 15}
_GET_VERSION = 1
_PATH_BENEATH = 1


def kernel_abi() -> int:
    """The ABI that the kernel offers, or 0 without Landlock."""
    try:
        return call("landlock_create_ruleset", 0, 0, _GET_VERSION)
    except OSError:
        return 0


def ruleset(abi: int, readable: Iterable[str], writable: Iterable[str], *, session: bool = False) -> int:
    """A descriptor for rules that allow these paths and deny all else. Missing paths are skipped.

    A session may also make symbolic links and named pipes. Each of its commands enters the rules anew and
    may signal the others, so its signals are left to seccomp.
    """
    handled = (1 << _FILE_RIGHTS_BY_ABI.get(abi, 16)) - 1
    network = 0b11 if abi >= 4 else 0
    scopes = (0b01 if session else 0b11) if abi >= 6 else 0
    writing = _READ | _WRITE | (_MAKE_FIFO | _MAKE_SYM if session else 0)
    attributes = struct.pack("QQQ", handled, network, scopes)
    rules = call("landlock_create_ruleset", attributes, len(attributes))
    for paths, rights in ((readable, _READ), (writable, writing)):
        for path in paths:
            _allow(rules, path, rights & handled)
    return rules


def _allow(rules: int, path: str, rights: int) -> None:
    try:
        target = os.open(path, os.O_PATH | os.O_CLOEXEC)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        if not stat.S_ISDIR(os.fstat(target).st_mode):
            rights &= _ON_FILES
        call("landlock_add_rule", rules, _PATH_BENEATH, struct.pack("=Qi", rights, target))
    finally:
        os.close(target)


def enter(rules: int) -> None:
    call("landlock_restrict_self", rules)
