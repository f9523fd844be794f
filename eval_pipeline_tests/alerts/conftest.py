import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from eval_pipeline.store.database import Store
from eval_pipeline_tests.alerts.fixtures import Shop


class SlackServer(ThreadingHTTPServer):
    """Accepts webhooks at any path, and the Web API under /api/."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.posts = []
        # Each is a status, a body and headers, used once before the default response.
        self.failures = []
        self.on_request = lambda: None

    def list_texts(self, path=None):
        return [post["text"] for post in self.posts if path in (None, post["path"])]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.on_request()
        if self.server.failures:
            status, text, headers = self.server.failures.pop(0)
        else:
            status, headers = 200, {}
            text = '{"ok": true}' if self.path.startswith("/api/") else "ok"
            self.server.posts.append(
                body | {"path": self.path, "auth": self.headers["Authorization"]}
            )
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def slack(monkeypatch):
    with SlackServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("SLACK_WEBHOOK_URL", f"{server.url}/hook")
        yield server
        server.shutdown()


@pytest.fixture
def store(tmp_path):
    store = Store.open(tmp_path)
    yield store
    store.close()


@pytest.fixture
def shop(project, slack, tmp_path):
    return Shop(project, tmp_path / "drift.json")
