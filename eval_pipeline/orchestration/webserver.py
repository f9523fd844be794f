"""The webserver of `evals serve`: the web app and Dagster's UI on one port, behind one guard."""

from pathlib import Path
from threading import Thread
from typing import Any
from unittest.mock import patch

from dagster._core.workspace.context import WorkspaceProcessContext
from dagster_webserver.app import create_app_from_workspace_process_context
from dagster_webserver.webserver import DagsterWebserver
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from eval_pipeline.orchestration.run_requests import PARTITION_HELP
from eval_pipeline.web.access import protect_app
from eval_pipeline.web.app import create_app, preload_assets

_DAGSTER_HOME_PATH = "/overview"
_POLL_INTERVAL_MS = 2000
_API_PREFIXES = ("/graphql", "/download_debug", "/logs/", "/notebook", "/dagit/", "/report_asset_")
_WEB_APP_LINK = (
    b'<a id="evals-link" href="/" style="position:fixed;left:160px;bottom:20px;z-index:10;'
    b"padding:6px 12px;border-radius:8px;background:#2856b8;color:#fff;"
    b'font:14px system-ui;text-decoration:none">Evals</a>'
)
# The dialog that adds a partition has no option for a help text.
_PARTITION_HELP_STYLE = (
    "<style>[class*=partitionBox]{display:block !important}[class*=partitionBox]::after"
    f"{{display:block;margin-top:8px;content:'{PARTITION_HELP.replace('`', '')}'}}</style>"
).encode()
_render_dagster_index = DagsterWebserver.index_html_endpoint


class PathDispatcher:
    """Sends requests for the routes of `web_app` to it, and all others to `dagster_app`."""

    def __init__(self, web_app: Starlette, dagster_app: ASGIApp) -> None:
        self._web_app, self._dagster_app = web_app, dagster_app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._web_app if self._is_web_app_request(scope) else self._dagster_app
        await app(scope, receive, send)

    def _is_web_app_request(self, scope: Scope) -> bool:
        if scope["type"] != "http":
            return False
        # Both have /runs/ID. Dagster's ids are UUIDs.
        if scope["path"].startswith("/runs/"):
            return bool(scope["path"].startswith("/runs/run-"))
        return any(route.matches(scope)[0] != Match.NONE for route in self._web_app.routes)


def create_guarded_app(
    context: WorkspaceProcessContext, root: Path, host: str, port: int
) -> ASGIApp:
    """Return the web app of `root` and Dagster's UI of `context`, guarded for `host` and `port`."""
    # Dagster has no option for a link.
    with patch.object(DagsterWebserver, "index_html_endpoint", _render_linked_index):
        dagster_app = create_app_from_workspace_process_context(context, "", _POLL_INTERVAL_MS)
    web_app = create_app(root, dagster_url=_DAGSTER_HOME_PATH)
    Thread(target=preload_assets, daemon=True).start()
    return protect_app(PathDispatcher(web_app, dagster_app), host, port, _API_PREFIXES)


def _render_linked_index(webserver: DagsterWebserver[Any, Any], request: Request) -> Response:
    """Return Dagster's page for `request`, with a link to the web app and help on partitions."""
    response = _render_dagster_index(webserver, request)
    del response.headers["content-length"]
    body = response.body.replace(b"</body>", _WEB_APP_LINK + _PARTITION_HELP_STYLE + b"</body>")
    return HTMLResponse(body, response.status_code, response.headers)
