"""The options for a model that is reached over HTTP, and the rules for which secrets are sent to it.

A run stores its config, so the config holds only the names of environment variables, and never a secret itself.
`EndpointConfig.credentials` reads those variables, and registers their values for redaction.
"""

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
"""Matches printable ASCII that has no space at either end."""
_SECRET_HEADER = re.compile(r"(auth|authorization|cookie|credentials?|key|password|secret|token)$", re.IGNORECASE)


def _check_no_password(url: str) -> str:
    authority = url.split("/")[2]
    if "@" in authority:
        raise ValueError("a password in a URL would be stored with the run. Use api_key_var")
    return url


Url = Annotated[str, Field(pattern=r"^https?://[^/\s]"), AfterValidator(_check_no_password)]


@dataclass(frozen=True, repr=False)
class Credentials:
    """The key and the headers that every request to one server carries. It has no repr, which would show them."""

    key: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    secret_headers: dict[str, str] = field(default_factory=dict)
    advice: str = ""
    """What to tell the user when the server refuses the credentials."""


class EndpointConfig(Options):
    """How to reach a model that a server runs."""

    base_url: Url | None = None
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Without one, ramet runs the model itself."""
    api_key_var: str | None = Field(None, min_length=1)
    """The variable that holds the endpoint's key. By default OpenAI gets OPENAI_API_KEY, and other hosts no key."""
    headers: dict[str, str] = Field(default_factory=dict)
    """Extra HTTP headers for every request. They are stored with the run, so they must hold no secret."""
    headers_from_env: dict[str, str] = Field(default_factory=dict)
    """Secret HTTP headers. Each maps to the name of the environment variable that holds its value."""
    timeout: PositiveFloat = 4 * 3600
    """How many seconds one request may take."""
    max_retries: NonNegativeInt = 5
    """How many times a request is repeated after a 429, a 5xx, a lost connection or a broken answer."""

    def credentials(self) -> Credentials:
        """Read the key and the secret headers from their variables. Raise a `UserError` if one is not set."""
        if self.api_key_var:
            key = read_key(self.api_key_var)
            advice = f"The key is read from the variable {self.api_key_var}."
        elif is_openai(self.base_url or ""):
            key = read_key(OPENAI_KEY_VARIABLE, optional=OPENAI_KEY_VARIABLE)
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
    def _keep_model_name_as_typed(cls, table: Any) -> Any:
        """Keep a subclass's `name` from being resolved as a local path, if it names a model at an endpoint."""
        if isinstance(table, dict) and table.get("base_url"):
            return with_name_as_typed(table)
        return table

    @model_validator(mode="after")
    def _check_headers(self) -> Self:
        """Refuse headers that cannot be sent, and secret ones that would be stored with the run."""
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
    """Return the URL without a final `/v1`, since not all of an engine's routes are below that."""
    return base_url.rstrip("/").removesuffix("/v1")


def is_openai(url: str) -> bool:
    """Return whether the URL is that of OpenAI's own API, or of one of its regions, over HTTPS."""
    return re.match(r"https://([a-z]+\.)?api\.openai\.com(:443)?(/|$)", url, re.IGNORECASE) is not None


def read_key(variable: str, optional: str | None = None) -> str:
    """Return the API key in the environment variable `variable`, and register it for redaction.

    An unset variable is a `UserError`, unless it is the one named by `optional`. The key is then empty.
    """
    key = os.environ.get(variable, "").strip()
    if not key and variable != optional:
        # The name stays out of the message, in case it is the key itself.
        raise UserError("The environment variable that api_key_var names is not set. It must hold the endpoint's key.")
    if not re.fullmatch(r"[!-~]*", key):
        raise UserError(f"The key in {variable} has a space or another character that a header cannot hold.")
    remember_secret_values(key)
    return key


def _read_header(name: str, variable: str) -> str:
    """Return the value of the secret header `name` from its variable, and register it for redaction."""
    value = os.environ.get(variable, "").strip()
    if not value:
        raise UserError(f"The environment variable that headers_from_env names for {name} is not set.")
    if not _HEADER_VALUE.fullmatch(value):
        raise UserError(f"The header in {variable} has a character that a header cannot hold.")
    remember_secret_values(value)
    return value
