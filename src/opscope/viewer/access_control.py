"""ASGI middleware that rejects requests with an invalid host, origin or token."""

import ipaddress
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send


def is_loopback(host: str) -> bool:
    return host == "localhost" or (_is_ip_address(host) and ipaddress.ip_address(host).is_loopback)


def _is_ip_address(host: str) -> bool:
    try:
        return bool(ipaddress.ip_address(host).version)
    except ValueError:
        return False


class AccessControlMiddleware:
    """The token is the first path segment and not a cookie, because a browser sends cookies to every port of a host."""

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token, self._host = app, token.encode(), host.lower()

    def _is_allowed_host(self, authority: str) -> bool:
        """Return whether `authority` names this server.

        Another site's name that resolves to this machine is rejected. Any port is accepted, so that tunnels work.
        """
        try:
            hostname = urlsplit(f"//{authority}").hostname or ""
        except ValueError:
            return False
        is_public = not is_loopback(self._host)
        return is_loopback(hostname) or (
            is_public and (_is_ip_address(hostname) or hostname in (self._host, socket.gethostname().lower()))
        )

    def _get_request_rejection_reason(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        authority = headers.get("host", "")
        if "@" in authority or not self._is_allowed_host(authority):
            return "The Host header does not name this server."
        if headers.get("origin", f"http://{authority}") != f"http://{authority}":
            return "Requests from other sites are refused."
        if not secrets.compare_digest(b"".join(scope["raw_path"].split(b"/")[1:2]), self._token):
            return "Open the full URL that opscope printed. It contains a token."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection_reason = self._get_request_rejection_reason(scope)
        await (PlainTextResponse(rejection_reason, 403) if rejection_reason else self._app)(scope, receive, send)
