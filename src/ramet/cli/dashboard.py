"""`ramet dashboard`: serves a web page that shows the runs under a folder. The app itself is in `ramet.dashboard`."""

import socket
import zlib
from contextlib import suppress
from pathlib import Path

from ramet.cli.arguments import Parser
from ramet.errors import UserError
from ramet.system.signals import Stop, Stopped, run_to_completion
from ramet.web.addresses import LOOPBACK, is_loopback, listen, url_of

DEFAULT_PORTS = range(20_000, 30_000)


def main(arguments: list[str]) -> None:
    """Serve the dashboard until the user stops it."""
    options = _parser().parse_args(arguments)
    folder = options.folder.expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"{options.folder} is not a folder. Give the one that holds your runs, or a run directory.")
    if options.port is not None and not 0 <= options.port <= 65535:
        raise UserError(f"--port must be from 0 to 65535, not {options.port}.")

    # These import FastAPI, which is slow to load, so `--help` and the checks above come first.
    from ramet.dashboard.app import dashboard_app
    from ramet.web.serving import serve_while

    with _listen(options.host, options.port, folder) as listener, Stop("Stopping.") as stop, suppress(Stopped):
        is_private = is_loopback(listener.getsockname()[0])
        # A public address is reached under names that are not known here, so it takes any unless the user lists them.
        allowed_hosts = None
        if is_private or options.allow_host:
            allowed_hosts = {name.lower() for name in [*options.allow_host, options.host]}
        app = dashboard_app(folder, allowed_hosts)
        print(f"The runs in {folder} are at {url_of(listener)}/", flush=True)
        if not is_private:
            print("There is no login: whoever reaches this address can read them.", flush=True)
        run_to_completion(serve_while(app, listener, stop.wait()))


def _parser() -> Parser:
    parser = Parser("dashboard", "Show the runs under a folder, live or finished.")
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DIR",
        nargs="?",
        default=Path("outputs"),
        help="the folder that holds the runs (default: %(default)s)",
    )
    parser.add_argument("--host", default=LOOPBACK, help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, help="the port (default: one derived from DIR, or else any free one)")
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="also answer requests for this host name, such as a proxy's",
    )
    return parser


def _listen(host: str, port: int | None, folder: Path) -> socket.socket:
    """Open the listening socket. By default a folder always gets the same port, so that links outlast a restart."""
    if port is None:
        usual_port = DEFAULT_PORTS[zlib.crc32(bytes(folder)) % len(DEFAULT_PORTS)]
        with suppress(UserError):  # Another program has taken it.
            return listen(host, usual_port)
    return listen(host, port or 0)
