"""A read-only web page of the runs in a folder, for this machine alone."""

import errno
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl, unquote

from traceml.analyzer.live.child import child, end_with_parent
from traceml.errors import TraceMLError

if TYPE_CHECKING:
    from traceml.analyzer.live.catalog import Catalog

DEFAULT_PORT = 8765
DEFAULT_FOLDER = "traceml_runs"

# A page elsewhere can point its own name at 127.0.0.1, but cannot make a browser send these.
# Any port will do, because an SSH tunnel may change it.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "connect-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        why = "is in use" if error.errno == errno.EADDRINUSE else "cannot be opened by this user"
        raise TraceMLError(f"Port {port} {why}.") from error


def address(listener: socket.socket) -> str:
    return f"http://localhost:{listener.getsockname()[1]}"


def server_for(folder: Path, listener: socket.socket) -> ThreadingHTTPServer:
    from traceml.analyzer.live.catalog import Catalog

    class Handler(_Handler):
        catalog = Catalog(folder)

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    return server


@contextmanager
def alongside(run_dir: str | os.PathLike[str], port: int = DEFAULT_PORT) -> Iterator[None]:
    """Serve a job's run from a child process during the block. No failure of it stops the job."""
    run = Path(run_dir).absolute()
    # In traceml_runs/ earlier runs are served too. Any other parent, such as /tmp, may be private.
    folder = run.parent if run.parent.name == DEFAULT_FOLDER else run
    with ExitStack() as stack:
        try:
            try:
                listener = listen(port)
            except TraceMLError as error:
                print(f"traceml: {error} The dashboard takes another.", file=sys.stderr)
                listener = listen(0)
            with listener:
                fd = listener.fileno()
                options = {"pass_fds": [fd], "stdout": subprocess.DEVNULL}
                stack.enter_context(child("traceml.analyzer.live.dashboard", folder, fd, **options))
                print(f"traceml: dashboard at {address(listener)}", file=sys.stderr, flush=True)
        except (TraceMLError, OSError) as error:
            print(f"traceml: no dashboard; training goes on. {error}", file=sys.stderr)
        yield


class _Handler(BaseHTTPRequestHandler):
    catalog: "Catalog"
    timeout = 60  # for a connection that says nothing

    def do_GET(self) -> None:
        from traceml.analyzer.report.templates import fill

        if not _OWN_HOST.fullmatch(", ".join(self.headers.get_all("Host", []))):
            return self._send(HTTPStatus.FORBIDDEN, "Open the dashboard as localhost.\n")
        try:
            status, page = self._page()
        except (TraceMLError, OSError) as error:
            status = HTTPStatus.UNPROCESSABLE_ENTITY
            page = fill("message.html", title="Cannot show that", text=str(error), served=True)
        return self._send(status, page)

    do_HEAD = do_GET

    def _page(self) -> tuple[HTTPStatus, str]:
        from traceml.analyzer.report.html import diff_html, report_html
        from traceml.analyzer.report.templates import fill

        route, _, text = self.path.partition("?")
        query = dict(parse_qsl(text, errors="surrogateescape"))
        shown = self.headers.get("X-Shown-Version")
        # A name is only ever looked up among the runs that were found, never joined to a path.
        runs = self.catalog.find()
        if route == "/":
            entries = self.catalog.entries(runs)
            version = str(hash(tuple((name, entry.version) for name, entry in entries.items())))
            if version == shown:
                return HTTPStatus.NO_CONTENT, ""
            folder = str(self.catalog.folder)
            page = fill("runs.html", runs=entries, folder=folder, served=True, version=version)
            return HTTPStatus.OK, page
        if route == "/run" and (run := runs.get(query.get("name", ""))):
            entry = self.catalog.opened(run)
            if entry.version == shown:
                return HTTPStatus.NO_CONTENT, ""
            if entry.analysis is None:
                raise TraceMLError(entry.problem)
            page = report_html(
                entry.analysis, served=True, version=entry.version, recent=entry.live
            )
            return HTTPStatus.OK, page
        # A form cannot hold every file name, so the buttons' values are quoted once more.
        base, head = (unquote(query.get(x, ""), errors="surrogateescape") for x in ("base", "head"))
        if route == "/compare" and base in runs and head in runs:
            comparison = self.catalog.compare(runs[base], runs[head])
            return HTTPStatus.OK, diff_html(comparison, served=True)
        advice = "There is no such page or run. Pick one from the list of all runs."
        page = fill("message.html", title="Not found", text=advice, served=True)
        return HTTPStatus.NOT_FOUND, page

    def _send(self, status: HTTPStatus, page: str) -> None:
        body = page.encode()
        with suppress(ConnectionError):  # the tab was closed
            self.send_response(status)
            for name, value in (*_HEADERS.items(), ("Content-Length", str(len(body)))):
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """An open page asks every two seconds, which is not news."""


if __name__ == "__main__":
    end_with_parent()
    server_for(Path(sys.argv[1]), socket.socket(fileno=int(sys.argv[2]))).serve_forever()
