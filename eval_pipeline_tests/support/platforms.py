"""A loopback fake of Azure OpenAI, Bedrock and Vertex AI, with their token endpoints.

It checks each platform's paths, versions and credentials, and forwards the call to the fake
provider.
"""

import hashlib
import hmac
import json
import re
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import httpx
import jwt
from anthropic._cloud_clients.bedrock._client import ANTHROPIC_API_VERSION
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

AWS_KEY_ID, AWS_SECRET = "AKIALOOPBACKTEST", "aws-secret-7c1f09d2"
AZURE_KEY, BEDROCK_KEY = "azure-key-51b7e0aa", "bedrock-key-90d3c2f1"
AZURE_TOKEN, GOOGLE_TOKEN = "entra-token-3e9a41c7", "google-token-b82f66d0"
IDENTITY_HEADER = "identity-header-1f4d"
AZURE_DEPLOYMENTS = {"production": "gpt-4o-mini"}
_SIGNATURE = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
)
_VERTEX_PATH = re.compile(
    r"/v1/projects/shop-project/locations/(?:global|us-east5)"
    r"/publishers/anthropic/models/([^/:]+):rawPredict"
)


class RejectionError(Exception):
    """The arguments are the status and the message."""


def require(condition, status, message):
    if not condition:
        raise RejectionError(status, message)


class PlatformHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        self.content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.route, self.query = url.path, dict(parse_qsl(url.query))
        self.server.paths.append(self.path)
        handlers = {
            "identity": self.issue_azure_token,
            "token": self.issue_google_token,
            "openai": self.call_azure,
            "model": self.call_bedrock,
            "v1": self.call_vertex,
        }
        try:
            require(handler := handlers.get(self.route.split("/")[1]), 404, "Not found")
            status, body = handler()
        except RejectionError as rejection:
            status, body = rejection.args[0], {"error": {"message": rejection.args[1]}}
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def issue_azure_token(self):
        resource = "https://cognitiveservices.azure.com"
        require(self.headers["X-IDENTITY-HEADER"] == IDENTITY_HEADER, 401, "Wrong identity header")
        require(self.query["resource"] == resource, 400, "Wrong resource")
        expiry = {"expires_on": str(int(time.time()) + 3600), "token_type": "Bearer"}
        return 200, {"access_token": AZURE_TOKEN, "resource": resource} | expiry

    def issue_google_token(self):
        assertion = dict(parse_qsl(self.content.decode()))["assertion"]
        audience = "https://oauth2.googleapis.com/token"
        key = jwt.Key.load(self.server.public_key, "RS256")
        claims = jwt.decode(assertion, key, ["RS256"], audience=audience)
        require(claims["scope"].endswith("/cloud-platform"), 400, "Wrong scope")
        return 200, {"access_token": GOOGLE_TOKEN, "expires_in": 3600}

    def call_azure(self):
        has_token = self.headers["Authorization"] == f"Bearer {AZURE_TOKEN}"
        require(has_token or self.headers["api-key"] == AZURE_KEY, 401, "Access denied")
        require("OpenAI-Organization" not in self.headers, 400, "Unexpected organization")
        body, version = json.loads(self.content), self.query.get("api-version")
        if match := re.fullmatch(r"/openai/deployments/([^/]+)(/chat/completions)", self.route):
            require(version == "2024-10-21", 404, "Resource not found")
            deployment, path = match.groups()
        else:
            match = re.fullmatch(r"/openai/v1(/chat/completions|/responses)", self.route)
            require(match and version in (None, "v1", "preview"), 404, "Resource not found")
            deployment, path = body["model"], match[1]
        require(deployment in AZURE_DEPLOYMENTS, 404, "DeploymentNotFound")
        return self.forward("OPENAI", path, body | {"model": AZURE_DEPLOYMENTS[deployment]})

    def call_bedrock(self):
        if self.headers["Authorization"] != f"Bearer {BEDROCK_KEY}":
            self.verify_signature()
        require(match := re.fullmatch(r"/model/([^/]+)/invoke", self.route), 404, "Not found")
        model = re.fullmatch(r"(?:global|us)\.anthropic\.(.+)", unquote(match[1]))
        require(model, 400, "The provided model identifier is invalid.")
        return self.call_claude(model[1])

    def verify_signature(self):
        """Signature Version 4, computed without botocore."""
        require(match := _SIGNATURE.fullmatch(self.headers["Authorization"] or ""), 403, "Unsigned")
        key_id, scope, names, signature = match.groups()
        require(key_id == AWS_KEY_ID, 403, "The security token is invalid.")
        require(scope.endswith("/us-west-2/bedrock/aws4_request"), 403, "Wrong scope")
        headers = "".join(f"{name}:{self.headers[name]}\n" for name in names.split(";"))
        content_hash = hashlib.sha256(self.content).hexdigest()
        request = "\n".join(["POST", quote(self.route), "", headers, names, content_hash])
        request_hash = hashlib.sha256(request.encode()).hexdigest()
        text = "\n".join(["AWS4-HMAC-SHA256", self.headers["X-Amz-Date"], scope, request_hash])
        digest = f"AWS4{AWS_SECRET}".encode()
        for part in (*scope.split("/"), text):
            digest = hmac.digest(digest, part.encode(), "sha256")
        require(digest.hex() == signature, 403, "The request signature does not match.")

    def call_vertex(self):
        require(self.headers["Authorization"] == f"Bearer {GOOGLE_TOKEN}", 401, "UNAUTHENTICATED")
        require(match := _VERTEX_PATH.fullmatch(self.route), 404, "NOT_FOUND")
        return self.call_claude(unquote(match[1]))

    def call_claude(self, model):
        body = json.loads(self.content)
        require("model" not in body, 400, "model: Extra inputs are not permitted")
        require(body.pop("anthropic_version", "") == ANTHROPIC_API_VERSION, 400, "Wrong version")
        return self.forward("ANTHROPIC", "/v1/messages", body | {"model": model})

    def forward(self, vendor, path, body):
        require(not self.server.echoes_token, 403, f"Denied for {self.headers['Authorization']}")
        variables = self.server.provider_variables
        headers = {
            "Authorization": f"Bearer {variables[f'{vendor}_API_KEY']}",
            "anthropic-version": ANTHROPIC_API_VERSION,
        }
        url = variables[f"{vendor}_BASE_URL"].rstrip("/") + path
        response = self.server.client.post(url, json=body, headers=headers)
        return response.status_code, response.json()


@contextmanager
def run_platforms(provider, directory):
    """Yield the server. Its `variables` point each SDK and sign-in at it, and at nothing else."""
    key = rsa.generate_private_key(65537, 2048)
    server = ThreadingHTTPServer(("127.0.0.1", 0), PlatformHandler)
    server.paths, server.echoes_token, server.public_key = [], False, key.public_key()
    server.provider_variables, server.client = provider.env, httpx.Client(trust_env=False)
    url = f"http://127.0.0.1:{server.server_port}"
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "project_id": "shop-project",
        "client_email": "evals@example.com",
        "private_key": pem.decode(),
        "token_uri": f"{url}/token",
    }
    (directory / "account.json").write_text(json.dumps(account))
    server.variables = {
        "AZURE_OPENAI_ENDPOINT": url,
        "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
        "IDENTITY_ENDPOINT": f"{url}/identity",
        "IDENTITY_HEADER": IDENTITY_HEADER,
        "AZURE_POD_IDENTITY_AUTHORITY_HOST": url,
        "ANTHROPIC_BEDROCK_BASE_URL": url,
        "AWS_ACCESS_KEY_ID": AWS_KEY_ID,
        "AWS_SECRET_ACCESS_KEY": AWS_SECRET,
        "AWS_REGION": "us-west-2",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(directory / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(directory / "absent"),
        "ANTHROPIC_VERTEX_BASE_URL": f"{url}/v1",
        "GOOGLE_APPLICATION_CREDENTIALS": str(directory / "account.json"),
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": url.removeprefix("http://"),
        "GCE_METADATA_IP": url.removeprefix("http://"),
        "https_proxy": url,
    }
    Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    with server, server.client:
        try:
            yield server
        finally:
            server.shutdown()
