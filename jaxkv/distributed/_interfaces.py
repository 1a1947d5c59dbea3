"""This host's own addresses, which Python's library cannot list."""

import ctypes
import ipaddress
import os
import socket
import sys

_UP_AND_RUNNING = 0x1 | 0x40


class _Interface(ctypes.Structure):
    """The first fields of `struct ifaddrs`."""

    _fields_ = (
        ("following", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def outside_addresses() -> list[str]:
    """The IPv4 addresses of the links that are running, but for loopback."""
    libc, first, found = ctypes.CDLL(None, use_errno=True), ctypes.c_void_p(), set()
    if libc.getifaddrs(ctypes.byref(first)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    place = first.value
    while place:
        link = _Interface.from_address(place)
        if link.address and link.flags & _UP_AND_RUNNING == _UP_AND_RUNNING:
            raw = ctypes.string_at(link.address, 8)  # On BSD, a length comes before the family.
            family = int.from_bytes(raw[:2], sys.byteorder) if sys.platform == "linux" else raw[1]
            if family == socket.AF_INET:
                found.add(ipaddress.IPv4Address(raw[4:]))
        place = link.following
    libc.freeifaddrs(first)
    return [str(address) for address in sorted(found) if not address.is_loopback]
