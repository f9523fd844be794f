"""Access control for the web app and Dagster: the Host and Origin checks, and the token."""

import hmac
import socket
import time
from collections.abc import Sequence
from functools import cache
from urllib.parse import parse_qs, urlsplit

import jinja2
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from eval_pipeline.errors import InvalidInputError
from eval_pipeline.reporting.html.rendering import create_environment
from eval_pipeline.settings import Settings, read_variable

TOKEN_VARIABLE = "EVALS_UI_TOKEN"
LOOPBACK_HOSTNAMES = ("127.0.0.1", "localhost", "::1")
_MIN_TOKEN_LENGTH = 16
_TOKEN_ADVICE = "Generate one with: openssl rand -hex 32"
_SESSION_COOKIE = "evals_session"
_SESSION_MAX_AGE_S = 30 * 86400
# The sign-in form posts to the requested page, with this prefix before the page's own query.
_SIGN_IN_PREFIX = b"sign-in&"
_MAX_SIGN_IN_BYTES = 4096
_PUBLIC_PATHS = ("/static/style.css", "/static/app.js")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_RESPONSE_HEADERS = {
    "X-Frame-Options": "DENY",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_SIGN_IN_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; form-action 'self'",
    "Cache-Control": "no-store",
    "WWW-Authenticate": "Bearer",
}
_PROXY_ADVICE = "Behind a reverse proxy, set EVALS_UI_URL to the public address."


def read_token(host: str) -> str | None:
    """Return the token for a server that listens on `host`, or None if it needs and has none.

    Raises InvalidInputError if the token is weak, or is unset while `host` is not loopback.
    """
    token = read_variable(TOKEN_VARIABLE)
    if token is None and host not in LOOPBACK_HOSTNAMES:
        raise InvalidInputError(
            f"--host {host!r} is not loopback, so {TOKEN_VARIABLE} must be set. {_TOKEN_ADVICE}"
        )
    if token and not (len(token) >= _MIN_TOKEN_LENGTH and token.isascii() and token.isprintable()):
        raise InvalidInputError(
            f"{TOKEN_VARIABLE} must have at least {_MIN_TOKEN_LENGTH} printable ASCII characters. "
            f"{_TOKEN_ADVICE}"
        )
    return token


def protect_app(app: ASGIApp, host: str, port: int, api_prefixes: Sequence[str] = ()) -> ASGIApp:
    """Return `app`, which listens on `host` and `port`, behind the checks that it needs.

    For `api_prefixes`, see `OriginGuard`.
    """
    token, public_url = read_token(host), Settings().ui_url
    # At the other end of a tunnel, the server's own address may belong to an unrelated server.
    if public_url == format_url(host, port):
        public_url = None
    if token:
        app = TokenGuard(app, token)
    return OriginGuard(app, public_url, api_prefixes, allow_any_host=bool(token))


def create_listener(host: str, port: int) -> socket.socket:
    """Return a socket that listens on `host` and `port`. Raises InvalidInputError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InvalidInputError(
            f"port {port} cannot be used on {host}: {error.strerror}. Choose another with --port"
        ) from None


def describe_login(token: str | None) -> str:
    """Return how a server with `token` is protected, for its start-up message."""
    return f"behind {TOKEN_VARIABLE}" if token else "with no login"


def format_url(host: str, port: int) -> str:
    """Return the URL at which this machine reaches a server that listens on `host` and `port`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class OriginGuard:
    """Refuses DNS rebinding, cross-origin requests and framing. Links to pages still open.

    `public_url` is the address of a reverse proxy. `api_prefixes` are the paths at which a GET
    returns data or has side effects; another origin cannot link to them. `allow_any_host` is safe
    only in front of `TokenGuard`, whose cookie a browser never sends to a rebound name.
    """

    def __init__(
        self,
        app: ASGIApp,
        public_url: str | None = None,
        api_prefixes: Sequence[str] = (),
        *,
        allow_any_host: bool = False,
    ) -> None:
        self._app, self._api_prefixes = app, tuple(api_prefixes)
        self._allow_any_host = allow_any_host
        self._public_origin = _parse_origin(public_url or "")
        self._public_hostname = self._public_origin[1] if self._public_origin else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _RESPONSE_HEADERS.items():
                    headers.append(name, value)
            await send(message)

        app = self._app
        if scope["type"] != "lifespan" and (violation := self._find_violation(scope)):
            is_http = scope["type"] == "http"
            app = PlainTextResponse(violation, 403) if is_http else WebSocketClose(1008)
        await app(scope, receive, send_with_headers)

    def _find_violation(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host = headers.get("host", "")
        address = _parse_origin(f"http://{host}")
        if not address or not (self._is_direct(address[1]) or address[1] == self._public_hostname):
            return f"Host {host!r} is not allowed. {_PROXY_ADVICE}"
        origin = headers.get("origin")
        if origin is not None and not self._is_own_origin(origin, host):
            return f"Origin {origin!r} is not allowed. {_PROXY_ADVICE}"
        site = headers.get("sec-fetch-site")
        if site == "same-origin":
            return None
        is_read = scope.get("method") in ("GET", "HEAD")
        is_api = scope["path"].startswith(self._api_prefixes)
        # A link opened from another program has the site "none", and plain HTTP has no site.
        if is_read and is_api and scope["query_string"]:
            return f"A GET of {scope['path']} with a query string is not allowed. Use POST."
        is_link = is_read and not is_api and headers.get("sec-fetch-dest") == "document"
        if site not in (None, "none") and not is_link:
            return f"Sec-Fetch-Site {site!r} is allowed only for a link to a page."
        return None

    def _is_direct(self, hostname: str) -> bool:
        """Return True if `hostname` may name this server itself, and not its proxy."""
        is_other_allowed = self._allow_any_host and hostname != self._public_hostname
        return hostname in LOOPBACK_HOSTNAMES or is_other_allowed

    def _is_own_origin(self, origin: str, host: str) -> bool:
        parsed = _parse_origin(origin)
        if parsed is None:
            return False
        # Host has the port of an SSH tunnel, but no scheme. The proxy's scheme must match.
        matches_host = parsed == _parse_origin(f"{parsed[0]}://{host}")
        return parsed == self._public_origin or (matches_host and self._is_direct(parsed[1]))


class TokenGuard:
    """Requires `token` as a bearer token, or the session cookie that the sign-in form sets.

    The cookie is a signed expiry time, so it does not reveal `token` and ends when that changes.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("method") == "POST" and scope["query_string"].startswith(_SIGN_IN_PREFIX):
            app = await self._sign_in(Request(scope, receive))
        elif scope["type"] != "lifespan" and not self._is_authorized(HTTPConnection(scope)):
            is_http = scope["type"] == "http"
            app = _render_sign_in(scope["query_string"]) if is_http else WebSocketClose(1008)
        await app(scope, receive, send)

    def _is_authorized(self, connection: HTTPConnection) -> bool:
        if connection.scope.get("method") == "GET" and connection.scope["path"] in _PUBLIC_PATHS:
            return True
        scheme, _, bearer = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(bearer.encode(), self._token):
            return True
        expiry, _, signature = connection.cookies.get(_SESSION_COOKIE, "").partition(".")
        is_signed = hmac.compare_digest(signature.encode(), self._sign(expiry).encode())
        return is_signed and int(expiry) > time.time()

    async def _sign_in(self, request: Request) -> Response:
        query = request.scope["query_string"].removeprefix(_SIGN_IN_PREFIX)
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > _MAX_SIGN_IN_BYTES:
                break
        submitted = parse_qs(body.decode(errors="replace")).get("token", [""])[0].strip()
        if not hmac.compare_digest(submitted.encode(), self._token):
            return _render_sign_in(query, has_failed=True)
        # Neither form can name another host, or move a query to another path.
        path = "/" + request.scope["raw_path"].decode("latin-1").lstrip("/\\")
        response = RedirectResponse(f"?{query.decode('latin-1')}" if query else path, 303)
        expiry = str(int(time.time()) + _SESSION_MAX_AGE_S)
        response.set_cookie(
            _SESSION_COOKIE,
            f"{expiry}.{self._sign(expiry)}",
            _SESSION_MAX_AGE_S,
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response

    def _sign(self, expiry: str) -> str:
        return hmac.new(self._token, f"session {expiry}".encode(), "sha256").hexdigest()


def _render_sign_in(query: bytes, *, has_failed: bool = False) -> Response:
    action = "?" + (_SIGN_IN_PREFIX + query).decode("latin-1")
    text = _load_sign_in_template().render(action=action, has_failed=has_failed, dagster_url=None)
    return HTMLResponse(text, 401, _SIGN_IN_HEADERS)


@cache
def _load_sign_in_template() -> jinja2.Template:
    return create_environment(__package__).get_template("sign_in.html")


def _parse_origin(url: str) -> tuple[str, str, int] | None:
    """Return the scheme, hostname and port of the HTTP `url`, or None if it is not one."""
    try:
        parts = urlsplit(url.strip())
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
    except ValueError, KeyError:
        return None
    return (parts.scheme, parts.hostname, port) if parts.hostname else None
