"""The adapters for Claude on Amazon Bedrock and on Vertex AI.

Their SDK clients move the model's id from the body to the path, so they take the body parsed.
"""

import asyncio
from typing import Any

import anthropic
import httpx2
import orjson

from eval_pipeline.errors import InvalidInputError, TransientError
from eval_pipeline.providers.anthropic_adapter import AnthropicAdapter
from eval_pipeline.providers.credentials import get_api_key, get_base_url, get_vertex_region
from eval_pipeline.settings import read_variable

_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_AWS_ADVICE = "Run `aws sso login`, or set AWS_PROFILE or AWS_ACCESS_KEY_ID"
_GOOGLE_ADVICE = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
)


class BedrockAdapter(AnthropicAdapter):
    """Calls InvokeModel with a Bedrock API key, or signed with AWS's credential chain."""

    def _create_client(self, client_type: Any, **options: Any) -> Any:
        settings = self.settings
        self._sign_in_errors: tuple[type[Exception], ...] = ()
        if not (key := get_api_key(settings)):
            from botocore.exceptions import BotoCoreError, ClientError

            # The SDK raises RuntimeError if the chain has no credentials.
            self._sign_in_errors = (BotoCoreError, ClientError, RuntimeError)
        try:
            client = anthropic.AsyncAnthropicBedrock(
                **options, api_key=key, aws_region=settings.region, base_url=get_base_url(settings)
            )
        except ValueError:
            raise InvalidInputError(
                f"{self.model} needs its Bedrock region: set `region`, or AWS_REGION"
            ) from None
        except self._sign_in_errors as error:
            raise self._build_sign_in_error(error, _AWS_ADVICE) from None
        # The SDK would take a blank AWS_BEARER_TOKEN_BEDROCK, as CI sets it, for a key.
        client.api_key = key or None
        return client

    async def _send(self, content: bytes) -> Any:
        body = orjson.loads(content)
        try:
            return await self.client.post(self.path, body=body, cast_to=httpx2.Response)
        except self._sign_in_errors as error:
            raise self._build_sign_in_error(error, _AWS_ADVICE) from None


class VertexAdapter(AnthropicAdapter):
    """Calls rawPredict with an access token, or with Google's application default credentials."""

    def _create_client(self, client_type: Any, **options: Any) -> Any:
        settings = self.settings
        self._credentials: Any = None
        self._sign_in_lock = asyncio.Lock()
        self._token = get_api_key(settings)
        variables = map(read_variable, ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"))
        project = settings.project or next(filter(None, variables), None)
        return anthropic.AsyncAnthropicVertex(
            **options,
            region=get_vertex_region(settings),
            project_id=project or anthropic.not_given,
            access_token=self._token or None,
            base_url=get_base_url(settings),
        )

    async def _send(self, content: bytes) -> Any:
        # Left to the SDK, each call in flight would request a token of its own.
        async with self._sign_in_lock:
            if not self._token and not (self._credentials and self._credentials.valid):
                await asyncio.to_thread(self._sign_in)
        if not self.client.project_id:
            raise InvalidInputError(
                f"{self.model} needs its Google Cloud project: set `project`, "
                "or GOOGLE_CLOUD_PROJECT"
            )
        body = orjson.loads(content)
        return await self.client.post(self.path, body=body, cast_to=httpx2.Response)

    def _sign_in(self) -> None:
        import google.auth
        from google.auth.exceptions import GoogleAuthError, TransportError
        from google.auth.transport.requests import Request

        try:
            if not self._credentials:
                self._credentials, project = google.auth.default(scopes=[_GOOGLE_SCOPE])
                self.client.project_id = self.client.project_id or project
            self._credentials.refresh(Request())
        except GoogleAuthError as error:
            if isinstance(error, TransportError) or error.retryable:
                raise TransientError("no reply from the sign-in service of Google") from None
            raise self._build_sign_in_error(error, _GOOGLE_ADVICE) from None
        self.client.access_token = self._credentials.token
