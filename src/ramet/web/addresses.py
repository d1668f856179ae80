"""Where to listen, and how others reach it."""

import ipaddress
import os
import socket

from ramet.errors import UserError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int = 0) -> socket.socket:
    """Port 0 is any free one."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        why = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise UserError(f"Cannot listen on {host} at port {port}: {why}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a body waits 40 ms behind its header
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def free_port(host: str) -> int:
    """For a program that cannot pick one itself."""
    with listen(host) as listener:
        return listener.getsockname()[1]


def local_address_toward(host: str) -> str:
    """The address of the interface through which this machine reaches `host`."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # only picks a route: nothing is sent
        return probe.getsockname()[0]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
