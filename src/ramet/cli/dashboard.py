"""`ramet dashboard`: the runs under a folder, in a browser."""

import socket
import zlib
from contextlib import suppress
from pathlib import Path

from ramet.cli.arguments import Parser
from ramet.errors import UserError
from ramet.system.signals import Stop, Stopped, run_to_completion
from ramet.web.addresses import LOOPBACK, is_loopback, listen, url_of

PORTS = range(20_000, 30_000)


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    folder = options.folder.expanduser().resolve()
    if not folder.is_dir():
        raise UserError(f"{options.folder} is not a folder. Give the one that holds your runs, or a run directory.")
    if options.port is not None and not 0 <= options.port <= 65535:
        raise UserError(f"--port must be from 0 to 65535, not {options.port}.")
    from ramet.dashboard.app import dashboard_app  # these bring in FastAPI, which help and mistakes do without
    from ramet.web.serving import serve_while

    with _listen(options.host, options.port, folder) as listener, Stop("Stopping.") as stop, suppress(Stopped):
        private = is_loopback(listener.getsockname()[0])
        hosts = {name.lower() for name in [*options.allow_host, options.host]}
        app = dashboard_app(folder, hosts if private or options.allow_host else None)
        print(f"The runs in {folder} are at {url_of(listener)}/", flush=True)
        if not private:
            print("There is no login: whoever reaches this address can read them.", flush=True)
        run_to_completion(serve_while(app, listener, stop.wait()))


def _parser() -> Parser:
    parser = Parser("dashboard", "Show the runs under a folder, live or finished.")
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", nargs="?", default=Path("outputs"), help="default: %(default)s")
    add("--host", default=LOOPBACK, help="default: %(default)s")
    add("--port", type=int, help="default: one that follows from DIR, or else any free one")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a name under which a proxy passes requests")
    return parser


def _listen(host: str, port: int | None, folder: Path) -> socket.socket:
    if port is None:
        with suppress(UserError):  # the same one each time, so that links last
            return listen(host, PORTS[zlib.crc32(bytes(folder)) % len(PORTS)])
    return listen(host, port or 0)
