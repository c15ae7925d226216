"""Runs a command that may not copy to or from another process's memory, as under a container's seccomp profile."""

import ctypes
import errno
import os
import platform
import struct
import sys

_CALLS = {"x86_64": (310, 311), "aarch64": (270, 271)}  # process_vm_readv and process_vm_writev
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_SET_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER_MODE = 38, 22, 2


def forbid_cma():
    read, write = _CALLS[platform.machine()]
    program = [
        (_LOAD, 0, 0, 0),  # the system call's number
        (_JUMP_IF_EQUAL, 2, 0, read),
        (_JUMP_IF_EQUAL, 1, 0, write),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _FAIL | errno.EPERM),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(_SET_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
    assert prctl(_SET_SECCOMP, _FILTER_MODE, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0


if __name__ == "__main__":
    forbid_cma()
    os.execv(sys.argv[1], sys.argv[1:])
