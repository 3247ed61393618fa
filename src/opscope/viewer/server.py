"""The viewer's HTTP server, which runs on a background thread."""

import html
import os
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.routing import Route

from opscope.errors import OpscopeError, UsageError
from opscope.store.run_reader import Run
from opscope.text.strict_json import as_strict_json
from opscope.viewer import html_page
from opscope.viewer.access_control import AccessControlMiddleware
from opscope.viewer.api.query_parameters import QueryParameters
from opscope.viewer.api.routes import ROUTES
from opscope.viewer.api.serializers import JsonObject
from opscope.viewer.api.verdict_page import build_error_or_magnitude_plot
from opscope.viewer.run_snapshot import SnapshotSource

if TYPE_CHECKING:
    from opscope.viewer.debugger_controller import WebDebuggerController

_SECURITY_HEADERS = [("referrer-policy", "no-referrer"), ("x-content-type-options", "nosniff")]


def _create_json_response(build_content: Callable[[], JsonObject]) -> Response:
    """Return the result of `build_content` as JSON. An OpscopeError becomes a `failure` field, which the page
    displays.
    """
    try:
        content = build_content()
    except OpscopeError as error:
        content = {"failure": str(error)}
    return Response(as_strict_json(content), media_type="application/json", headers={"cache-control": "no-store"})


def _create_app(source: SnapshotSource, token: str, controller: "WebDebuggerController | None") -> Starlette:
    static_files, index_html = html_page.list_static_files(), html_page.render_server_index_html()

    def serve_static_file(request: Request) -> Response:
        file = static_files.get(request.path_params["name"])
        return (
            FileResponse(file, headers={"cache-control": "private, max-age=86400"})
            if file
            else Response(status_code=404)
        )

    def get_run_and_debugger_state() -> JsonObject:
        # Read before the refresh, so that the snapshot includes everything up to the stop.
        debugger = controller and controller.get_state()
        return ROUTES["state"](
            source.refresh_snapshot(immediately=bool(debugger and debugger["stop"])), QueryParameters({})
        ) | {"debugger": debugger}

    def handle_api_request(request: Request) -> Response:
        name, query = request.path_params["name"], QueryParameters(request.query_params)
        if name not in ROUTES:
            return Response(status_code=404)
        return _create_json_response(
            get_run_and_debugger_state if name == "state" else lambda: ROUTES[name](source.snapshot, query)
        )

    async def handle_debug_command(request: Request) -> Response:
        if controller is None:
            return Response(status_code=404)
        command, text = request.path_params["command"], request.query_params.get("text", "")
        return await run_in_threadpool(_create_json_response, lambda: {"said": controller.send_command(command, text)})

    routes = [
        Route(f"/{token}/", lambda _: HTMLResponse(index_html, headers={"cache-control": "no-store"})),
        Route(f"/{token}/static/{{name}}", serve_static_file),
        Route(f"/{token}/api/{{name}}", handle_api_request),
        Route(f"/{token}/debug/{{command}}", handle_debug_command, methods=["POST"]),
    ]
    return Starlette(routes=routes)


class Viewer:
    """A running server. `url` is the page's URL, including the access token."""

    def __init__(
        self,
        subject: SnapshotSource,
        host: str = "127.0.0.1",
        port: int = 0,
        driver: "WebDebuggerController | None" = None,
    ) -> None:
        token = secrets.token_urlsafe(24)
        app = AccessControlMiddleware(_create_app(subject, token, driver), token, host)
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen on {host}, port {port}: {error}") from error
        url_host = socket.gethostname() if host in ("", "0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{listener.getsockname()[1]}/{token}/"
        server_options: dict[str, Any] = {
            "log_config": None,
            "access_log": False,
            "server_header": False,
            "proxy_headers": False,
        }
        config = uvicorn.Config(
            app, lifespan="off", ws="none", headers=_SECURITY_HEADERS, timeout_graceful_shutdown=1, **server_options
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="opscope-viewer", daemon=True)
        self._thread.start()
        # Compute the verdict in the background while the browser starts.
        threading.Thread(
            target=_create_json_response,
            args=(lambda: build_error_or_magnitude_plot(subject.snapshot, QueryParameters({})),),
            daemon=True,
        ).start()

    def wait(self) -> None:
        self._thread.join()

    def close(self) -> None:
        self._server.should_exit = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Viewer {self.url}>"

    def _repr_html_(self) -> str:
        url = html.escape(self.url)
        frame = f'<iframe src="{url}" width="100%" height="720" style="border:0"></iframe>'
        return f'<a href="{url}" target="_blank">Open in a tab</a>{frame}'


def view(
    run: Run | str | os.PathLike[str],
    other: Run | str | os.PathLike[str] | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    mapping: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Viewer:
    """Serve the page for one run, or for a reference and a suspect, until the viewer is closed. Return immediately."""
    return Viewer(SnapshotSource(run, other, mapping=mapping, rtol=rtol, atol=atol), host, port)
