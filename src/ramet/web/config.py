"""The settings of an endpoint, and which secrets are sent to it."""

import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat, model_validator

from ramet.errors import UserError
from ramet.options import Options, with_name_as_typed
from ramet.redaction import remember_secret_values

OPENAI_KEY_VARIABLE = "OPENAI_API_KEY"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"([!-~]([ -~]*[!-~])?)?")
_SECRET_HEADER = re.compile(r"(auth|authorization|cookie|credentials?|key|password|secret|token)$", re.IGNORECASE)


def _holds_no_password(url: str) -> str:
    if "@" in url.split("/")[2]:
        raise ValueError("a password in a URL would be stored with the run. Use api_key_var")
    return url


Url = Annotated[str, Field(pattern=r"^https?://[^/\s]"), AfterValidator(_holds_no_password)]


@dataclass(frozen=True, repr=False)
class Credentials:
    """What each request to a server carries."""

    key: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    secret_headers: dict[str, str] = field(default_factory=dict)
    advice: str = ""
    """What the user should check when the server refuses them."""


class EndpointConfig(Options):
    base_url: Url | None = None
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Unset, the model is loaded here."""
    api_key_var: str | None = Field(None, min_length=1)
    """The variable that holds the endpoint's key. Unset, only OpenAI is sent a key: that in OPENAI_API_KEY."""
    headers: dict[str, str] = Field(default_factory=dict)
    """HTTP headers of each request. They are stored with the run."""
    headers_from_env: dict[str, str] = Field(default_factory=dict)
    """Secret headers, each with the name of the variable that holds its value."""
    timeout: PositiveFloat = 4 * 3600
    """Seconds that a request may take."""
    max_retries: NonNegativeInt = 5
    """Of a request that gets a 429, a 5xx, or a broken answer."""

    def credentials(self) -> Credentials:
        """Read the key and the secret headers from their variables. A missing one is a `UserError`."""
        if self.api_key_var:
            key = read_key(self.api_key_var)
            advice = f"The key is read from the variable {self.api_key_var}."
        elif is_openai(self.base_url or ""):
            key = read_key(OPENAI_KEY_VARIABLE, OPENAI_KEY_VARIABLE)
            advice = f"The key is read from the variable {OPENAI_KEY_VARIABLE}."
        else:
            key = ""
            advice = (
                "No key was sent. Beside base_url, set api_key_var to the name of the variable that holds this "
                f"endpoint's key. {OPENAI_KEY_VARIABLE} goes only to OpenAI unless it is named there."
            )
        secret_headers = {name: _read_header(name, variable) for name, variable in self.headers_from_env.items()}
        if secret_headers:
            advice += f" Secret headers are read from {', '.join(self.headers_from_env.values())}."
        return Credentials(key, self.headers, secret_headers, advice)

    @model_validator(mode="before")
    @classmethod
    def _a_name_at_an_endpoint_is_no_path(cls, table: Any) -> Any:
        """For the subclasses that name their model."""
        return with_name_as_typed(table) if isinstance(table, dict) and table.get("base_url") else table

    @model_validator(mode="after")
    def _headers_can_be_sent_and_stored(self) -> Self:
        if (self.headers or self.headers_from_env) and not self.base_url:
            raise ValueError("Headers are sent only to an endpoint. Set base_url, or leave them out.")
        for name in self.headers | self.headers_from_env:
            if not _HEADER_NAME.fullmatch(name):
                raise ValueError(f"{name!r} cannot be the name of a header.")
            if name.lower() == "authorization" and self.api_key_var:
                raise ValueError("api_key_var sets the Authorization header. Give one of them.")
        for name, value in self.headers.items():
            if _SECRET_HEADER.search(name):
                raise ValueError(
                    f"The header {name} is a secret, and would be stored with the run. "
                    f'Put its value in a variable, and set headers_from_env = {{ "{name}" = "THAT_VARIABLE" }}.'
                )
            if not _HEADER_VALUE.fullmatch(value):
                raise ValueError(f"The header {name} must be printable ASCII, with no space at either end.")
        return self


def server_root(base_url: str) -> str:
    return base_url.rstrip("/").removesuffix("/v1")


def is_openai(url: str) -> bool:
    """Whether the URL is that of OpenAI's own API, or of one of its regions, over HTTPS."""
    return re.match(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", url, re.IGNORECASE) is not None


def read_key(variable: str, optional: str | None = None) -> str:
    """Return the key in `variable`, which may be unset only if it is the `optional` one."""
    key = os.environ.get(variable, "").strip()
    if not key and variable != optional:
        # The name stays out of the message, in case it is the key itself.
        raise UserError("The environment variable that api_key_var names is not set. It must hold the endpoint's key.")
    if not re.fullmatch(r"[!-~]*", key):
        raise UserError(f"The key in {variable} has a space or another character that a header cannot hold.")
    remember_secret_values(key)
    return key


def _read_header(name: str, variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UserError(f"The environment variable that headers_from_env names for {name} is not set.")
    if not _HEADER_VALUE.fullmatch(value):
        raise UserError(f"The header in {variable} has a character that a header cannot hold.")
    remember_secret_values(value)
    return value
