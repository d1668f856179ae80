import os
import re
from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat

from ramet.errors import UserError
from ramet.options import Options

DEFAULT_KEY_VARIABLE = "OPENAI_API_KEY"


def _holds_no_password(url: str) -> str:
    if "@" in url.split("/")[2]:
        raise ValueError("a password in a URL would be stored with the run. Use api_key_var")
    return url


Url = Annotated[str, Field(pattern=r"^https?://[^/\s]"), AfterValidator(_holds_no_password)]


class EndpointConfig(Options):
    base_url: Url | None = None
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Unset, the model is loaded here."""
    api_key_var: str = DEFAULT_KEY_VARIABLE
    """The environment variable that holds the endpoint's key."""
    timeout: PositiveFloat = 4 * 3600
    """Seconds that a request may take."""
    max_retries: NonNegativeInt = 5
    """Of a request that gets a 429, a 5xx, or a broken answer."""


def server_root(base_url: str) -> str:
    return base_url.rstrip("/").removesuffix("/v1")


def read_key(variable: str, default: str = DEFAULT_KEY_VARIABLE) -> str:
    """Empty where the default variable is unset, as an endpoint of one's own often takes no key."""
    key = os.environ.get(variable, "").strip()
    if not key and variable != default:
        # The name stays out of the message, in case it is the key itself.
        raise UserError("The environment variable that api_key_var names is not set. It must hold the endpoint's key.")
    if not re.fullmatch(r"[!-~]*", key):
        raise UserError(f"The key in {variable} has a space or another character that a header cannot hold.")
    return key
