"""The adapter for Azure OpenAI, with an API key or a Microsoft Entra ID sign-in."""

import re
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import httpx2
import openai

from eval_pipeline.errors import TransientError
from eval_pipeline.providers.credentials import (
    get_api_key,
    get_base_url,
    list_environment_headers,
)
from eval_pipeline.providers.openai_adapter import OpenAIAdapter
from eval_pipeline.settings import read_variable
from eval_pipeline.suite.vendors import OPENAI

if TYPE_CHECKING:
    from azure.identity.aio import DefaultAzureCredential

_TOKEN_SCOPE = "https://cognitiveservices.azure.com/.default"
# The API without dated versions. It takes the deployment's name in the body, not in the path.
_V1 = "v1"


class AzureAdapter(OpenAIAdapter):
    """Calls the deployment `settings.model` of an Azure OpenAI resource."""

    _credential: DefaultAzureCredential | None = None

    def _create_client(self, client_type: Any, **options: Any) -> Any:
        settings = self.settings
        self._api_version = settings.api_version or _V1
        endpoint = re.sub(r"(/openai(/v1)?)?/*$", "", get_base_url(settings) or "", count=1)
        if key := get_api_key(settings):
            options["api_key"] = key
        elif token := read_variable("AZURE_OPENAI_AD_TOKEN"):
            options["azure_ad_token"] = token
        else:
            from azure.identity.aio import DefaultAzureCredential, get_bearer_token_provider

            self._credential = DefaultAzureCredential()
            self._token_provider = get_bearer_token_provider(self._credential, _TOKEN_SCOPE)
            options["azure_ad_token_provider"] = self._fetch_token
        return openai.AsyncAzureOpenAI(
            **options,
            base_url=f"{endpoint}/openai/v1" if self._api_version == _V1 else f"{endpoint}/openai",
            api_version=self._api_version,
            default_headers=dict.fromkeys(list_environment_headers(OPENAI), self._sdk.omit),
        )

    async def close(self) -> None:
        await super().close()
        if self._credential:
            await self._credential.close()

    async def _send(self, content: bytes) -> Any:
        has_deployment_path = self._api_version != _V1 and self.path == "/chat/completions"
        deployment = f"/deployments/{quote(self.model, safe='')}" if has_deployment_path else ""
        url = self._base_url + deployment + self.path
        return await self.client.post(url, content=content, cast_to=httpx2.Response)

    async def _fetch_token(self) -> str:
        from azure.core.exceptions import AzureError, ServiceRequestError, ServiceResponseError

        try:
            return await self._token_provider()
        except ServiceRequestError, ServiceResponseError:
            raise TransientError("no reply from the sign-in service of Azure") from None
        except AzureError as error:
            advice = "Run `az login`, or set AZURE_OPENAI_API_KEY"
            raise self._build_sign_in_error(error, advice) from None
