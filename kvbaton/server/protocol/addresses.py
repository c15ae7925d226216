"""HOST:PORT, for IPv4, IPv6 and names."""

import ipaddress
import os
import socket

from kvbaton.refusals import InputError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise InputError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """A name that has both kinds of address means its IPv4 one, on every process alike."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise InputError(f"the host {host!r} has no address") from None
    return min((ipaddress.ip_address(address[0]) for *_, address in found), key=lambda ip: ip.version)


def resolve_address(address: str) -> str:
    """HOST:PORT as IP:PORT. One whose host has no address yet comes back as it is."""
    host, port = split_address(address)
    try:
        return join_address(str(resolve(host)), port)
    except ValueError:
        return address


def _family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def listen(host: str, port: int) -> socket.socket:
    ip = str(resolve(host))
    try:
        listener = socket.create_server((ip, port), family=_family(ip), backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit it
    return listener


def route_to(address: str) -> str:
    """Our own address on the way there. Nothing is sent."""
    host, port = split_address(resolve_address(address))
    with socket.socket(_family(host), socket.SOCK_DGRAM) as route:
        try:
            route.connect((host, port))
        except OSError as error:
            raise OSError(f"no route to {address} ({error})") from None
        return str(route.getsockname()[0])
