"""Serves the assistant on loopback: python server.py [PORT]"""

import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from assistant import answer


def get_served_commit():
    """Return COMMIT_SHA, which a deployment sets, or else HEAD; None if the tree is dirty."""
    if sha := os.environ.get("COMMIT_SHA"):
        return sha
    if subprocess.check_output(["git", "status", "--porcelain"]):
        return None
    return subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()


# Read once: a later commit does not change the code that this process has loaded.
SHA = get_served_commit()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        case = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(answer(case) | {"sha": SHA}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # The pipeline opens up to 64 connections at once.


if __name__ == "__main__":
    server = Server(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8321), Handler)
    print(f"http://127.0.0.1:{server.server_port}/answer", flush=True)
    server.serve_forever()
