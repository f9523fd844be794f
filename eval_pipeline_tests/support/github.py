"""A fake GitHub REST API on loopback, with its paging, size limits, permissions and rate limits."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

REPOSITORY, PULL_REQUEST = "shop/assistant", 7
BOT = {"login": "github-actions[bot]", "type": "Bot"}
FORBIDDEN = (403, {"message": "Resource not accessible by integration"}, {})
INVALID = (422, {"message": "Validation Failed"}, {})
NOT_FOUND = (404, {"message": "Not Found"}, {})


class FakeGitHub(HTTPServer):
    """`scripted_replies` answer the next requests. `user` is the token's owner."""

    token = "ghs_" + "fake0token" * 4

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.comments, self.statuses, self.scripted_replies = [], [], []
        self.user, self.is_read_only, self.loses_next_write_reply = BOT, False, False
        event = directory / "event.json"
        event.write_text(json.dumps({"pull_request": {"number": PULL_REQUEST}}))
        self.environment = {
            "GITHUB_API_URL": f"http://127.0.0.1:{self.server_port}",
            "GITHUB_REPOSITORY": REPOSITORY,
            "GITHUB_EVENT_PATH": str(event),
        }

    def add_comment(self, body, user):
        self.comments.append({"id": 1000 + len(self.comments), "body": body, "user": user})
        return self.comments[-1]

    def build_reply(self, method, url, authorization, payload):
        if authorization != f"Bearer {self.token}":
            return 401, {"message": "Bad credentials"}, {}
        if self.scripted_replies:
            return self.scripted_replies.pop(0)
        if method != "GET" and self.is_read_only:
            return FORBIDDEN
        reply = self._route(method, urlsplit(url), payload)
        if method != "GET" and self.loses_next_write_reply:
            self.loses_next_write_reply = False
            return 502, {"message": "Server Error"}, {}
        return reply

    def _route(self, method, url, payload):
        route = f"{method} {url.path.removeprefix(f'/repos/{REPOSITORY}')}"
        if route == "GET /user":
            return FORBIDDEN if self.user == BOT else (200, self.user, {})
        if route == f"GET /issues/{PULL_REQUEST}/comments":
            return self._list_comments(url)
        if "/comments" in route and not 0 < len(payload.get("body", "")) <= 65_536:
            return INVALID
        if route == f"POST /issues/{PULL_REQUEST}/comments":
            return 201, self.add_comment(payload["body"], self.user), {}
        for comment in self.comments:
            if route == f"PATCH /issues/comments/{comment['id']}":
                comment["body"] = payload["body"]
                return 200, comment, {}
        if match := re.fullmatch(r"POST /statuses/(.+)", route):
            return self._add_status(match[1], payload)
        return NOT_FOUND

    def _list_comments(self, url):
        query = {name: int(value) for name, (value,) in parse_qs(url.query).items()}
        size, page = min(query.get("per_page", 30), 100), query.get("page", 1)
        next_url = f"{self.environment['GITHUB_API_URL']}{url.path}?per_page={size}&page={page + 1}"
        headers = {"Link": f'<{next_url}>; rel="next"'} if len(self.comments) > size * page else {}
        return 200, self.comments[size * (page - 1) : size * page], headers

    def _add_status(self, sha, payload):
        description = payload.get("description", "")
        same = [s for s in self.statuses if (s["sha"], s["context"]) == (sha, payload["context"])]
        if (
            not re.fullmatch(r"[0-9a-f]{40}", sha)
            or payload["state"] not in ("error", "failure", "pending", "success")
            or len(description) > 140
            or any(ord(character) > 0xFFFF for character in description)
            or len(same) >= 1000
        ):
            return INVALID
        self.statuses.append(payload | {"sha": sha})
        return 201, self.statuses[-1], {}


class RequestHandler(BaseHTTPRequestHandler):
    def send_reply(self):
        payload = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        status, body, headers = self.server.build_reply(
            self.command, self.path, self.headers["Authorization"], payload
        )
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    do_GET = do_POST = do_PATCH = send_reply

    def log_message(self, *_):
        pass


@contextmanager
def serve_github(directory):
    with FakeGitHub(directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
