"""Parses and resolves HOST:PORT addresses, for IPv4, IPv6 and host names."""

import ipaddress
import os
import socket

from kvbaton.refusals import InputError


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_host = bool(host) and "/" not in host
    is_port = port.isdecimal() and int(port) in range(1, 65536)
    if not (is_host and is_port):
        raise InputError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Returns the IPv4 address of a name that has both kinds, so that all processes agree."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        raise InputError(f"the host {host!r} has no address") from None
    ips = [ipaddress.ip_address(address[0]) for *_, address in found]
    return min(ips, key=lambda ip: ip.version)


def resolve_address(address: str) -> str:
    """Turns HOST:PORT into IP:PORT. An address whose host does not resolve yet is unchanged."""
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
        reason = os.strerror(error.errno or 0)
        raise OSError(f"cannot listen on {join_address(host, port)}: {reason}") from None
    # Accepted connections inherit this option.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def route_to(address: str) -> str:
    """Returns this host's own IP address on the route to `address`. Nothing is sent."""
    host, port = split_address(resolve_address(address))
    with socket.socket(_family(host), socket.SOCK_DGRAM) as route:
        try:
            route.connect((host, port))
        except OSError as error:
            raise OSError(f"no route to {address} ({error})") from None
        return str(route.getsockname()[0])
