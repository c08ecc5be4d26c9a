"""Assembles and installs seccomp filters."""

import ctypes
import errno
import struct
from collections.abc import Iterable, Mapping

from .linux import call
from .syscalls import AUDIT_ARCH, NUMBERS

_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_ANY, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_SET_FILTER, NEW_LISTENER = 1, 1 << 3


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def fail(number: int) -> bytes:
    return _instruction(_RETURN, 0x00050000 | number)


ALLOW = _instruction(_RETURN, 0x7FFF0000)
ASK = _instruction(_RETURN, 0x7FC00000)
DENY = fail(errno.EPERM)
READ_ONLY = fail(errno.EACCES)


def argument(index: int, mask: int | None = None) -> bytes:
    """Loads the low half of an argument, which is all that the kernel reads of those tested here."""
    load = _instruction(_LOAD, 16 + 8 * index)
    return load if mask is None else load + masked(mask)


def masked(mask: int) -> bytes:
    """Keeps only these bits of the loaded value."""
    return _instruction(_AND, mask)


def if_among(values: Iterable[int], then: bytes) -> bytes:
    """Runs `then`, which must return, if the loaded value is one of these; else falls through."""
    *others, last = values
    jumps = [_instruction(_JUMP_IF_EQUAL, value, len(others) - at) for at, value in enumerate(others)]
    return b"".join(jumps) + _instruction(_JUMP_IF_EQUAL, last, 0, len(then) // 8) + then


def if_any(bits: int, then: bytes) -> bytes:
    return _instruction(_JUMP_IF_ANY, bits, 0, len(then) // 8) + then


def assemble(rules: Mapping[str, bytes], otherwise: bytes) -> bytes:
    """`rules` maps blank-separated system calls to what decides them. Other architectures get nothing."""
    program = _instruction(_LOAD, 4) + _instruction(_JUMP_IF_EQUAL, AUDIT_ARCH, 1) + fail(errno.ENOSYS)
    program += _instruction(_LOAD, 0)
    for names, decision in rules.items():
        if numbers := [NUMBERS[name] for name in names.split() if name in NUMBERS]:
            program += if_among(numbers, decision)
    return program + otherwise


def opens(decision: bytes) -> dict[str, bytes]:
    return {"open": argument(1) + decision, "openat": argument(2) + decision}


def install(program: bytes, flags: int) -> int:
    address = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
    return call("seccomp", _SET_FILTER, flags, struct.pack("HP", len(program) // 8, address))
