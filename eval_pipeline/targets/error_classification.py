"""Attributes an application's exception to its code, its provider or its environment."""

import re
from itertools import takewhile
from pathlib import Path

from eval_pipeline.answer import Json
from eval_pipeline.errors import ApplicationError, RunStoppedError, TransientError
from eval_pipeline.providers.errors import (
    ContentBlockedError,
    PromptTooLongError,
    RequestRejectedError,
    classify_http_error,
)
from eval_pipeline.suite.vendors import VENDORS

_SERVICE = "a service that the application called"
_SERVICE_ERROR_STATUSES = (401, 402, 403, 408, 429)
_MISSING_KEY_PATTERN = (
    r"KeyError: '\w+_API_KEY'|OpenAIError: .*(api_key|credentials)"
    r"|TypeError: .*resolve authentication"
)
_PROVIDER_PACKAGES = tuple(f"{name}." for name, each in VENDORS.items() if not each.platform)
_WEB_FRAMEWORKS = ("starlette.", "werkzeug.", "rest_framework.")
_THROTTLING_TYPES = {
    "RateLimitError",
    "ThrottlingException",
    "ResourceExhausted",
    "TooManyRequests",
}
_AUTHENTICATION_TYPES = {"AuthenticationError", "NoCredentialsError", "DefaultCredentialsError"}
_OUTAGE_TYPES = {
    *("APIConnectionError", "APITimeoutError", "OverloadedError", "ServiceUnavailableError"),
    *("ConnectionError", "gaierror", "IncompleteRead", "Timeout"),  # The standard library, requests
    *("TimeoutException", "NetworkError", "RemoteProtocolError"),  # httpx
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
}


def classify_exception(error: Json, directory: Path) -> Exception:
    """Return the exception to raise for `error`, which the worker script serialised.

    The whole cause chain is examined. `directory` holds the application's code.
    """
    for cause in error["chain"]:
        if failure := _classify_external_error(cause):
            return failure
    # Libraries wrap a missing extra in an ImportError of their own; other errors are new faults.
    for cause in takewhile(lambda cause: "builtins.ImportError" in cause["types"], error["chain"]):
        if cause["missing_module"] and not _is_own_module(cause["missing_module"], directory):
            return _build_dependency_error(cause["summary"])
    return ApplicationError(f"{error['chain'][0]['summary']}\n{error['traceback']}".strip())


def classify_stderr(exit_message: str, directory: Path) -> Exception:
    """Return the exception to raise for a command, from the last one in its `exit_message`."""
    exceptions = re.findall(
        r"^([\w.]*(?:Error|Exception|Timeout))\b(.*)", exit_message, re.MULTILINE
    )
    for type_name, message in exceptions[-1:]:
        summary = type_name.rpartition(".")[2] + message
        module = re.search(
            r"(?:No module named|Cannot find (?:module|package)) '([\w@].*?)'", message
        )
        if module and not _is_own_module(module[1], directory):
            return _build_dependency_error(summary)
        code = re.match(r": (?:Error code: |HTTP Error )?([45]\d\d)\b", message)
        if re.search(r"^Connection\w+Error|ECONNREFUSED|Connection refused", summary):
            type_name = "ConnectionError"
        cause = {"types": [type_name], "summary": summary, "code": "", "headers": {}}
        if failure := _classify_external_error(cause | {"status": int(code[1]) if code else None}):
            return failure
    return ApplicationError(exit_message)


def _is_own_module(name: str, directory: Path) -> bool:
    package = name.partition(".")[0]
    paths = (
        base / file for base in list_import_roots(directory) for file in (package, f"{package}.py")
    )
    return any(path.is_file() or any(path.glob("*.py")) for path in paths)


def list_import_roots(directory: Path) -> list[Path]:
    """Return the directories in `directory` that an application's modules are imported from."""
    return [base for base in (directory, directory / "src") if base.is_dir()]


def _build_dependency_error(summary: str) -> RunStoppedError:
    return RunStoppedError(
        f"the application's environment lacks a dependency: {summary}\n"
        "Install it with generation.setup, or name the right Python in generation.interpreter."
    )


def _classify_external_error(cause: Json) -> Exception | None:
    status, summary = cause["status"], cause["summary"]
    names = {type_name.rpartition(".")[2] for type_name in cause["types"]}
    from_sdk = any(type_name.startswith(_PROVIDER_PACKAGES) for type_name in cause["types"])
    if names & _THROTTLING_TYPES:
        status = 429
    elif (
        any(type_name.startswith(_WEB_FRAMEWORKS) for type_name in cause["types"]) and status != 429
    ):
        # This is the status of the application's own response, not of one that it received.
        status = status if status in (502, 503, 504) else None
    elif names & _AUTHENTICATION_TYPES or re.match(_MISSING_KEY_PATTERN, summary):
        return RunStoppedError(f"the application's key is missing or was refused: {summary}")
    if status and (status in _SERVICE_ERROR_STATUSES or status >= 500 or from_sdk):
        failure = classify_http_error(
            _SERVICE, status, cause["headers"], f"{cause['code']} {summary}"
        )
        # The application built the request, so a rejection is its own error.
        return (
            None
            if isinstance(failure, RequestRejectedError | PromptTooLongError | ContentBlockedError)
            else failure
        )
    # A socket's message has "timed out". Any other TimeoutError is the application's own.
    socket_timeout = names & {"TimeoutError", "timeout"} and "timed out" in summary
    # An error in the middle of a stream arrives under status 200.
    broken_stream = from_sdk and re.search("overloaded|server_error", cause["code"] + summary)
    if names & _OUTAGE_TYPES or socket_timeout or broken_stream:
        return TransientError(f"{_SERVICE} failed: {summary}")
    return None
