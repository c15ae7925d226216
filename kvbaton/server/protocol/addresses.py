"""HOST:PORT, for IPv4, IPv6 and names."""

import ipaddress
import os
import socket


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def address_family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def resolve(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    try:
        return ipaddress.ip_address(host if ":" in host else socket.gethostbyname(host))
    except (OSError, ValueError):
        raise ValueError(f"the host {host!r} has no address") from None


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((str(resolve(host)), port), family=address_family(host), backlog=2048)
    except OSError as error:
        raise OSError(f"cannot listen on {join_address(host, port)}: {os.strerror(error.errno or 0)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted connections inherit it
    return listener


def route_to(address: str) -> str:
    """Our own address on the way there. Nothing is sent."""
    host, port = split_address(address)
    with socket.socket(address_family(host), socket.SOCK_DGRAM) as route:
        try:
            route.connect((host, port))
        except OSError as error:
            raise OSError(f"no route to {address} ({error})") from None
        return str(route.getsockname()[0])
