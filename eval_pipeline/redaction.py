"""Identifies secrets, and removes them from text that is stored, logged or reported."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

REDACTED = "[redacted]"

# A variable's name, in upper case with underscores, either implies a secret or only allows one.
_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|AUTHORIZATION|_PWD|(^|_|DB|PG)PASS|_PW"
    r"|(API|ACCESS|SECRET|PRIVATE|ADMIN|MASTER|SIGNING|ENCRYPTION|ACCOUNT)_?KEY)(_?\d+)?$"
    r"|WEBHOOK(_URL)?$|HEARTBEAT_URL"
)
_AMBIGUOUS_NAME = re.compile(
    r"(KEY|AUTH)$|WEBHOOK|(^|_)(KEYS?|TOKENS?|SECRETS?|PASSWORDS?|PASS|CREDENTIALS?|PAT|SALT"
    r"|COOKIE|SIG|SIGNATURE|BEARER|JWT)(_|$)"
)
_NON_SECRET_NAME = re.compile(
    r"_(FILE|PATH|DIR|NAME|TYPE|MODEL|HEADER|PREFIX|ENV|ENDPOINT|HOST|REGION|VERSION|ID)$"
    r"|(?<!WEBHOOK)_UR[LI]$"
)
_DATA_KEY_NAME = re.compile(
    r"(SORT|PARTITION|PRIMARY|FOREIGN|CACHE|ROUTING|GROUP|OBJECT|S3|INDEX|PROJECT)_?KEY$"
)
_IDENTIFIER = re.compile(
    r"[A-Za-z][a-z]{1,13}([_.:][A-Za-z][a-z]{0,13}|[A-Z][a-z]{1,13}|_v?\d{1,2}){0,4}"
    r"|[A-Z]{2,14}(_[A-Z]{1,14}){0,4}"
)
_DATA_KEY = re.compile(r"([A-Za-z]{1,14}\d{0,4}|\d{1,4})([-_.:/]([A-Za-z]{1,14}\d{0,4}|\d{1,4}))*")
_FILE_PATH = re.compile(r"[~.]*(/[\w.-]+)+\.\w+")
_VENDOR_TOKEN = re.compile(
    r"(sk-|[sr]k_(live|test)_|gh[opsu]_|github_pat_|glpat-|xox[abp]-|hf_|AIza|eyJ)[\w.-]{20,}"
)
# Defaults and placeholders, which are also ordinary words.
_PLACEHOLDER = re.compile(
    r"pass(word)?|secret|token|postgres(ql)?|mysql|redis|admin(istrator)?|root|guest|default"
    r"|change_?me|example|placeholder|dummy|unused|test(ing)?|dev(elopment)?|local(host)?|ollama"
    r"|true|false|none|null|enabled|disabled|required|optional",
    re.IGNORECASE,
)
_USERINFO = re.compile(
    r"(?P<http>https?)?://(?P<user>[^/\s:@?\"]*)"
    r"(:(?!\d+[?#\"',])(?P<password>[^/\s]*))?@(?=[\w\[/])"  # A port is not a password.
)
# A query parameter, or a pair in a libpq, ODBC or Azure connection string.
_PARAMETER = re.compile(r"(?<![^\s?&;])(?P<name>[\w-]{1,40})=(?P<value>[^\s&;'\"]+)")
_FINGERPRINT = re.compile(r" \(scrypt:[0-9a-f]{12}\)$")
_MIN_WORD_LENGTH, _MIN_SUBSTRING_LENGTH, _MIN_USERINFO_TOKEN_LENGTH = 6, 8, 20
_DOTENV_NAME = re.compile(r"\.env(rc|\..+)?|.+\.env")
_DOTENV_TEMPLATE = re.compile(r"example|sample|template|dist")
_DEPENDENCY_DIRECTORIES = {"node_modules", "venv", "site-packages", "vendor", "__pycache__"}
_MAX_DOTENV_DEPTH = 4
_CREDENTIAL_FILE = re.compile(
    r"\.(netrc|npmrc|pypirc|pgpass|htpasswd|git-credentials)|id_(rsa|dsa|ecdsa|ed25519)"
    r"|.+\.(pem|key|p12|pfx|jks|tfvars|tfstate)"
    r"|\.?(credentials|secrets?|service[-_]account.*)(\.(json|ya?ml|toml|ini|txt))?"
)
# A literal in code or configuration: NAME = "VALUE", or a whole line NAME: VALUE.
_QUOTED_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,60})["']?\]?(: *\w+)? *[:=,] *"""
    r"""["']((Bearer|Basic|Token) )?(?P<value>[^\s"'{}$]+)["']"""
)
_BARE_ASSIGNMENT = re.compile(
    r"^\s*(export +|- +)?(?P<name>[\w-]{1,60})(: +|=)((Bearer|Basic|Token) )?"
    r"""(?P<value>[^\s"'(){}\[\]$,]+)\s*( #.*)?$"""
)
_VARIABLE_REFERENCE = re.compile(r"[A-Z]+(_[A-Z]+)+|[a-z_]+(\.[A-Za-z_]+)+")
_URL = re.compile(r"""://[^\s"'{}]+""")

# Variables that an application receives but `os.environ` lacks. Entries are never removed.
_registered_variables: list[tuple[str, str]] = []


def register_variables(variables: Mapping[str, str]) -> None:
    """Make every `Redactor` in this process, existing ones too, cover the secrets among these."""
    _registered_variables.extend(set(variables.items()).difference(_registered_variables))


def register_dotenv_files(root: Path) -> None:
    """Register the variables of the dotenv files in `root` and its subdirectories."""
    for variables in read_dotenv_files(root).values():
        register_variables(variables)


def read_dotenv_files(root: Path) -> dict[Path, dict[str, str]]:
    """Return the non-empty variables of each dotenv file in `root` and its subdirectories."""
    from dotenv.parser import parse_stream

    variables_by_path = {}
    for directory, subdirectories, file_names in root.walk():
        is_deepest = len(directory.parts) - len(root.parts) >= _MAX_DOTENV_DEPTH
        subdirectories[:] = [
            name
            for name in subdirectories
            if not (is_deepest or name.startswith(".") or name in _DEPENDENCY_DIRECTORIES)
        ]
        for name in filter(_DOTENV_NAME.fullmatch, file_names):
            path = directory / name
            if path.is_file() and os.access(path, os.R_OK) and not _DOTENV_TEMPLATE.search(name):
                with path.open(encoding="utf-8-sig", errors="replace") as file:
                    bindings = parse_stream(file)
                    variables_by_path[path] = {
                        each.key: each.value for each in bindings if each.key and each.value
                    }
    return variables_by_path


def is_credential_file(name: str) -> bool:
    """Return whether a file called `name` holds credentials by convention, as `.env` does."""
    is_match = _DOTENV_NAME.fullmatch(name) or _CREDENTIAL_FILE.fullmatch(name)
    return bool(is_match) and not _DOTENV_TEMPLATE.search(name)


@cache
def is_secret(name: str, value: str) -> bool:
    """Return whether the whole `value` of the variable, header or parameter `name` is a secret."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    if _SECRET_NAME.search(name) or _VENDOR_TOKEN.fullmatch(value):
        return True
    if not _AMBIGUOUS_NAME.search(name) or _NON_SECRET_NAME.search(name):
        return False
    identifier = _DATA_KEY if _DATA_KEY_NAME.search(name) else _IDENTIFIER
    is_ordinary = identifier.fullmatch(value) or _FILE_PATH.fullmatch(value)
    return len(value) >= _MIN_SUBSTRING_LENGTH and not is_ordinary


def redact_credentials(text: str) -> str:
    """Return `text` without the credentials of any URL or connection string in it."""
    for start, end in sorted(_find_credential_spans(text), reverse=True):
        text = text[:start] + REDACTED + text[end:]
    return text


def mask_input(name: str, value: str) -> str:
    """Return the `value` of input `name` without credentials. Distinct values stay distinct."""
    if _FINGERPRINT.search(value):
        return value
    variables = (key for key, other in os.environ.items() if other.strip() == value)
    is_token = _SECRET_NAME.search(name.upper()) or any(is_secret(key, value) for key in variables)
    masked = REDACTED if is_token and not _is_common(value) else redact_credentials(value)
    return value if masked == value else f"{masked} (scrypt:{_compute_fingerprint(value)})"


class Redactor:
    """Removes the secrets of the environment and of the registered variables from text."""

    def __init__(self, *secret_variables: str) -> None:
        self._secret_variables = secret_variables
        self._registered_count = -1
        self._patterns: list[tuple[str, re.Pattern[str]]] = []

    def __call__(self, text: str) -> str:
        for literal, pattern in self._get_patterns():
            if literal in text:
                text = pattern.sub(REDACTED, text)
        return text

    def may_match(self, serialized: str) -> bool:
        """Return False if no string in the JSON text `serialized` holds a secret."""
        return any(literal in serialized for literal, _ in self._get_patterns())

    def redact_error(self, text: str) -> str:
        """Return `text` without secrets or URL credentials. In an answer, those may be examples."""
        return redact_credentials(self(text))

    def redact_source(self, line: str) -> str:
        """Return a `line` of code or configuration without known secrets or literal credentials."""

        def redact_value(match: re.Match[str]) -> str:
            value = match["value"]
            is_ordinary = _is_common(value) or _VARIABLE_REFERENCE.fullmatch(value)
            if is_ordinary or not is_secret(match["name"], value):
                return match[0]
            return REDACTED.join(match[0].rsplit(value, 1))

        line = _URL.sub(lambda url: redact_credentials(url[0]), self(line))
        line = re.sub(rf"(?<![\w-]){_VENDOR_TOKEN.pattern}", REDACTED, line)
        return _BARE_ASSIGNMENT.sub(redact_value, _QUOTED_ASSIGNMENT.sub(redact_value, line))

    def redact_exception(self, error: BaseException) -> None:
        """Redact the arguments of `error` and of its cause chain, in place."""
        chain: list[BaseException] = []
        link: BaseException | None = error
        while link and link not in chain:
            chain.append(link)
            link.args = tuple(self.redact_error(a) if isinstance(a, str) else a for a in link.args)
            link = link.__cause__ or link.__context__

    def redact_json(self, value: Any, identifiers: Collection[str] = (), path: str = "") -> Any:
        """Redact each string in `value`, except at the dotted paths in `identifiers`."""
        if path in identifiers:
            return value
        if isinstance(value, str):
            return self(value)
        if isinstance(value, list):
            return [self.redact_json(item, identifiers, path) for item in value]
        if isinstance(value, dict):
            # Keys in the first two levels are field names. Deeper ones are the application's data.
            return {
                self(key) if "." in path else key: self.redact_json(
                    item, identifiers, f"{path}.{key}" if path else key
                )
                for key, item in value.items()
            }
        return value

    def _get_patterns(self) -> list[tuple[str, re.Pattern[str]]]:
        if self._registered_count != (count := len(_registered_variables)):
            patterns = {
                pattern
                for name, value in [*os.environ.items(), *_registered_variables]
                for pattern in _compile_patterns(name, value, name in self._secret_variables)
            }
            self._patterns = sorted(patterns, key=lambda pair: len(pair[0]), reverse=True)
            self._registered_count = count
        return self._patterns


@cache
def _compile_patterns(
    name: str, value: str, is_declared_secret: bool
) -> list[tuple[str, re.Pattern[str]]]:
    """Return each spelling of each secret in one variable, with the pattern that locates it."""
    patterns = []
    for prefix, secret, suffix in _find_secrets(name, value.strip(), is_declared_secret):
        # A common value identifies a secret only in its original context.
        is_common = _is_common(secret) or f"://{secret}:" in prefix
        for spelling in _list_spellings(secret):
            source = re.escape(spelling)
            if is_common:
                source = rf"(?<={re.escape(prefix)}){source}(?={re.escape(suffix)})(?!\w)"
            elif len(secret) < _MIN_SUBSTRING_LENGTH:
                source = rf"(?<![^\W_]){source}(?![^\W_])"
            patterns.append((spelling, re.compile(source)))
    return patterns


def _is_common(value: str) -> bool:
    """Return whether `value` is a placeholder, or short enough to occur in ordinary text."""
    min_length = _MIN_SUBSTRING_LENGTH if value.isdigit() else _MIN_WORD_LENGTH
    return len(value) < min_length or bool(_PLACEHOLDER.fullmatch(value))


def _find_secrets(
    name: str, value: str, is_declared_secret: bool
) -> Iterator[tuple[str, str, str]]:
    """Yield each secret in a variable, between the text that precedes and follows it."""
    if value and (is_declared_secret or is_secret(name, value)):
        yield f"{name}=", re.sub(r"^(Bearer|Basic|Token) +(?=\S)", "", value), ""
    if name.endswith("_HEADERS"):
        for header, _, header_value in (line.partition(":") for line in value.splitlines()):
            yield from _find_secrets(header.strip(), header_value.strip(), False)
    for start, end in _find_credential_spans(value):
        yield value[:start][-40:], value[start:end], value[end : end + 4]


def _find_credential_spans(text: str) -> list[tuple[int, int]]:
    spans = []
    for match in _USERINFO.finditer(text):
        if match["password"]:
            spans.append(match.span("password"))
        elif match["http"] and len(match["user"]) >= _MIN_USERINFO_TOKEN_LENGTH:
            spans.append(match.span("user"))
    for match in _PARAMETER.finditer(text):
        start, end = match.span("value")
        overlaps = any(start < other_end and other_start < end for other_start, other_end in spans)
        name = "PASSWORD" if match["name"] in ("Pwd", "pwd") else match["name"]
        if not overlaps and is_secret(name, match["value"]):
            spans.append((start, end))
    return spans


def _list_spellings(secret: str) -> set[str]:
    """Return `secret` as URLs, `repr` and JSON encode it."""
    encoded = secret.encode(errors="replace")
    spellings = {secret, unquote(secret), quote(encoded, safe=""), quote_plus(encoded)}
    spellings |= {repr(secret)[1:-1], json.dumps(secret)[1:-1]}
    return spellings | {json.dumps(each, ensure_ascii=False)[1:-1] for each in spellings}


@cache
def _compute_fingerprint(value: str) -> str:
    # The fingerprint is published, so a fast hash would allow a dictionary attack on a password.
    encoded = value.encode(errors="replace")
    return hashlib.scrypt(encoded, salt=b"evals named input", n=2**14, r=8, p=1, dklen=6).hex()
