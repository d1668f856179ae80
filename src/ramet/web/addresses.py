"""Opens listening sockets, and finds the addresses at which other processes can reach them."""

import ipaddress
import os
import socket

from ramet.errors import UserError

LOOPBACK = "127.0.0.1"


def listen(host: str, port: int = 0) -> socket.socket:
    """Return a listening TCP socket, or raise a `UserError` that says why not. Port 0 picks a free one."""
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        # `create_server` adds the address to a plain OSError's text, and the message below has it already.
        reason = os.strerror(error.errno) if type(error) is OSError and error.errno else error
        raise UserError(f"Cannot listen on {host} at port {port}: {reason}.") from None
    # Without this, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the HTTP URL of a listening socket, without a trailing slash."""
    host, port, *_ = listener.getsockname()
    if ":" in host:
        host = f"[{host}]"
    return f"http://{host}:{port}"


def free_port(host: str) -> int:
    """Return a port that is free right now, for a program that cannot pick one itself."""
    with listen(host) as listener:
        return listener.getsockname()[1]


def local_address_toward(host: str) -> str:
    """Return the address of the interface through which this machine reaches `host`."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        # Connecting a UDP socket only picks a route. Nothing is sent.
        probe.connect(address)
        return probe.getsockname()[0]


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost". No name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
