"""Keeps secrets, such as API keys and passwords, out of everything that ramet stores or shows.

The module has four parts, and each builds on the one before:

1. Detection. `is_secret` and `secret_spans` judge a value by the name that it stands under and by how it looks.
2. Configs. `without_secrets` replaces the secrets in a config with a placeholder before the config is stored.
3. Known secrets. `remember_secrets` collects the secrets that this process was given, and `redact` hides them in any
   text that repeats one, such as a traceback or an episode.
4. Logs. `LogScrubber` hides the known secrets in log files that other programs write.

Detection errs on the side of hiding. A value that is wrongly taken for a secret is still used as given. It is only not
stored, so a resume asks for it again.
"""

import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, quote_plus, unquote

PLACEHOLDER = "<secret-not-stored>"

TextSpan = tuple[int, int]
"""The start and end of a part of a text, as in a slice."""
ConfigKey = tuple[str | int, ...]
"""The path to a value in a config: a name for each table on the way, and an index for each list."""


# 1. Detection

# These two patterns match names in snake case. The first marks a secret, whatever its value looks like. The second
# matches names that end in "key" or "token" but are about data, such as `answer_key` and `eos_token`.
_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|api_?key|api_?token|(^|_)(credential|creds|authorization|auth|cookie|bearer|jwt)"
    r"|_(pwd|pat|secret)|(db|smtp|ftp|redis|proxy|user)_pass|webhook(_url)?"
    r"|(access|secret|private|auth|license|subscription|app|client|master|admin|signing|encryption|account|service"
    r"|session|refresh|bearer|bot|hf|hub|github|gh|slack|openai|anthropic|wandb)_?(key|token))s?(_\d+)?$"
)
_DATA_NAME = re.compile(
    r"(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|think|thinking|target|answer|question"
    r"|prompt|text|input|output|label|id|sort|cache|column|field|reward|score|metric|task|group|split|primary|public"
    r"|solution|completion|response|message|messages|yes|no|good|bad|step|max|min|num|idempotency)_(key|token)s?$"
)

# These patterns match values, and not names.
_DUMMY_VALUES = {"", "empty", "none", "null", "dummy", "unused", "true", "false", "basic", "bearer", "oauth", "oauth2"}
_NUMBER = re.compile(r"[\d_.e+]+")
_PLAIN_WORD = re.compile(r"([A-Z]?[a-z]+([A-Z][a-z]+)*|[A-Z]+)?\d{0,4}[a-zA-Z]?")
_CREDENTIAL_SHAPE = re.compile(r"(Bearer )?[!-;=-Z^-z~]{6,}")
"""Six or more ASCII characters, without the spaces and brackets that prose and special tokens have."""
_GAME_SECRET = re.compile(r"[A-Za-z][a-z]{,9}|\d{,9}|\W+")
"""A short word, a number or punctuation. A guessing game may have one of these under the name `secret`."""
_KEY_LIKE = re.compile(r"^[A-Z]{4,}\d+$|-\d{3}|(?i:-(key|secret)|secret[-\d])")
"""What gives a key away although it is made of plain words, as in `ABCD1234` or `my-secret-1`."""
_VENDOR_KEY = re.compile(
    r"(?<![\w-])(sk-[\w-]{20,}|(hf|ghp|gho|ghs|gsk)_[A-Za-z0-9]{30,}|github_pat_\w{30,}|xox[abp]-[\w-]{20,}"
    r"|AIza[\w-]{35}|AKIA[A-Z0-9]{16})"
)
"""The key formats of well-known services, which are secrets under any name."""

# These find secrets inside longer texts.
_URL = re.compile(r"://[^\s\"'<>]+")
_URL_USERINFO = re.compile(r"://(?P<user>[^:/?#@]*)(?::(?P<password>[^/]*))?@")
_URL_PARAMETER = re.compile(r"[?&;#](?P<name>[\w.%-]{1,64})=(?P<value>[^&;#]*[^&;#.,:)\]])")
_SECRET_URL_PARAMETERS = {"key", "token", "secret", "sig", "signature", "code", "pass", "pwd", "appid"}
_ASSIGNMENT = re.compile(
    r"""
    (?<![\w-])(?P<name>[\w-]{1,64})
    (?=                                          # A lookahead, since the value may hold an assignment of its own.
        (?: ["']?[ ]?[=:][ ]? | (?P<spaced>[ ]) )
        (?: (?:Bearer|Basic|Token)[ ] )?
        (?: "(?P<double>[^"\n]{1,4096})"
          | '(?P<single>[^'\n]{1,4096})'
          | (?P<bare>[^\s"',;&=<{\[][^\s"',;&})\]]{0,4095})
        )
    )
    """,
    re.VERBOSE,
)


def is_secret(name: str, value: str) -> bool:
    """Return whether the whole of `value` is a secret, given the key, flag or variable that it stands under."""
    name = _snake_case(name)
    if value.lower() in _DUMMY_VALUES or value.startswith("$"):
        return False
    if value.startswith("/") and os.path.exists(value):
        return False  # The path of a file of credentials is not itself a secret.
    if name.endswith("tokens") and (_NUMBER.fullmatch(value) or _looks_like_a_name(value)):
        return False  # These are a model's tokens, as in `max_tokens`.
    if _SECRET_NAME.search(name):
        return True

    # What remains are ambiguous names, such as `key` and `token`. There the value has to look like a secret too.
    if _DATA_NAME.search(name) or not _CREDENTIAL_SHAPE.fullmatch(value):
        return False
    if re.search(r"(^|_)(token|secret)s?$", name):
        return not _GAME_SECRET.fullmatch(value)
    if re.search(r"(^|_)(keys?|pass)$", name):
        return not _looks_like_a_name(value)
    return False


def secret_spans(name: str, text: str) -> list[TextSpan]:
    """Find the secrets in a config value. It may be one secret, or a URL, a command or JSON that contains some."""
    if is_secret(name, text):
        return [(0, len(text))]
    if name == "chat_template":
        return []  # A template is full of assignments to names such as `token`.
    vendor_keys = [match.span() for match in _VENDOR_KEY.finditer(text) if re.search(r"\d|[A-Z]", match[0])]
    return [*vendor_keys, *_url_spans(text), *_assignment_spans(text)]


def replace_spans(text: str, spans: list[TextSpan]) -> str:
    """Return the text with a placeholder for each span. Overlapping spans share one placeholder."""
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start >= position:
            pieces += [text[position:start], PLACEHOLDER]
        position = max(position, end)
    pieces.append(text[position:])
    return "".join(pieces)


def _url_spans(text: str) -> Iterator[TextSpan]:
    """Find the passwords and the secret query parameters of the URLs in a text."""
    for url in _URL.finditer(text):
        userinfo = _URL_USERINFO.match(text, *url.span())
        if userinfo and userinfo["password"]:
            yield userinfo.span("password")
        elif userinfo and userinfo["user"] and text.endswith(("http", "https"), 0, url.start()):
            yield userinfo.span("user")  # In `https://TOKEN@host`, a token takes the place of the user's name.

        for parameter in _URL_PARAMETER.finditer(text, *url.span()):
            name = _snake_case(parameter["name"])
            has_secret_name = name in _SECRET_URL_PARAMETERS or name.endswith("_signature")
            if has_secret_name or is_secret(name, unquote(parameter["value"])):
                yield parameter.span("value")


def _assignment_spans(text: str) -> Iterator[TextSpan]:
    """Find the secrets in forms such as `HF_TOKEN=x`, `"api_key": "x"`, `--password x` and `Authorization: Basic x`."""
    for match in _ASSIGNMENT.finditer(text):
        is_flag = match["name"].startswith("--")
        if match["spaced"] and not is_flag:
            continue  # Only a flag is separated from its value by just a space.
        quoting = next(group for group in ("double", "single", "bare") if match[group])
        value = match[quoting]
        follows_a_space = text[match.start(quoting) - 1] == " "
        if quoting == "bare" and not is_flag and follows_a_space and re.fullmatch(r"[A-Za-z][a-z]*\W*", value):
            continue  # This is prose, as in "Guess the password: it is short."
        if is_secret(match["name"], value):
            yield match.span(quoting)


def _looks_like_a_name(value: str) -> bool:
    """Return whether a value reads like the name of a column or a file, such as `sentence1` or `gpt4_answer`."""
    if value.startswith(("sk-", "sk_", "hf_")) or _KEY_LIKE.search(value):
        return False
    return all(_PLAIN_WORD.fullmatch(word) for word in re.split(r"[_./:-]", value))


def _snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


# 2. Configs, which are given here as plain JSON values

PASSTHROUGH_TABLES = {"args", "taskset", "agent", "extra_body", "kwargs", "vllm", "vllm_command", "headers"}
"""The parts of a config that ramet passes on to other code, with whatever the user has put in them."""
_TABLES_OF_SECRETS = {"credentials", "creds", "auth", "secrets", "api_keys", "passwords", "cookies"}
"""A value in one of these tables is judged by the table's name, unless its own name matches `_PUBLIC_NAME`."""
_PUBLIC_NAME = re.compile(r"(^|_)(type|method|scheme|user|username|name|id|url|host|region|file|path|var|env)$")
_TABLES_OF_NAMES = {"headers_from_env", "columns"}
"""The values in these tables name variables or columns, and so are never secrets."""


@dataclass(frozen=True)
class SecretValue:
    """A config value that is a secret or contains some."""

    key: ConfigKey
    text: str
    spans: list[TextSpan]
    """Where the secrets are in `text`."""

    @property
    def secrets(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


def find_secrets(config: Any) -> list[SecretValue]:
    """Return the values of a config that are secrets or contain some."""
    values = list(_scan(config, key=(), name=""))
    secrets = {secret for value in values for secret in value.secrets}
    # A key that is repeated under another name is still a key. A common word that serves as a password is not.
    distinctive = {secret for secret in secrets if len(secret) >= 6 and not secret.isalpha() and secret != PLACEHOLDER}
    for value in values:
        if PASSTHROUGH_TABLES.intersection(value.key):
            for secret in distinctive:
                value.spans.extend(match.span() for match in re.finditer(re.escape(secret), value.text))
    return [value for value in values if value.spans]


def without_secrets(config: Any) -> Any:
    """Return a copy of a config, or of a list of command-line arguments, with a placeholder for each secret."""
    replacements = {value.key: replace_spans(value.text, value.spans) for value in find_secrets(config)}

    def copy(value: Any, key: ConfigKey) -> Any:
        if isinstance(value, dict):
            return {name: copy(child, (*key, name)) for name, child in value.items()}
        if isinstance(value, list):
            return [copy(child, (*key, index)) for index, child in enumerate(value)]
        return replacements.get(key, value)

    return copy(config, ())


def comparable_configs(stored: Any, config: Any) -> tuple[Any, Any]:
    """Return a run's stored config and a new one without their secrets, so that a rotated key is no difference."""
    stored = without_secrets(stored)
    return stored, _match_placeholders(stored, config, without_secrets(config))


def secret_variable_name(config: Any, key: ConfigKey) -> str:
    """Return the name of the environment variable through which a resume can be given the secret at `key`."""
    name = _snake_case("_".join(flag_parts(config, key))).upper()
    ascii_name = name.encode("ascii", "backslashreplace").decode().replace("\\", "")
    return f"RAMET_SECRET_{ascii_name}"


def flag_parts(config: Any, key: ConfigKey) -> list[str]:
    """Return the parts of the command-line flag for `key`. A flag refers to a list item by its `name` if it has one."""
    labels = []
    for part in key:
        config = config[part]
        is_named = isinstance(part, int) and isinstance(config, dict) and "name" in config
        labels.append(str(config["name"] if is_named else part))
    return labels


def _match_placeholders(stored: Any, given: Any, redacted: Any) -> Any:
    """Return `redacted`, the redacted form of `given`, with placeholders also wherever `stored` has them.

    Whatever the user gives in place of a secret is thus accepted as one, even if it does not look like a secret.
    """
    if isinstance(stored, dict) and isinstance(given, dict):
        return {key: _match_placeholders(stored.get(key), given[key], redacted[key]) for key in given}
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        return list(map(_match_placeholders, stored, given, redacted))
    if isinstance(stored, str) and PLACEHOLDER in stored and isinstance(given, str | int):
        pattern = r"[^\s&]+".join(map(re.escape, stored.split(PLACEHOLDER)))
        if stored == PLACEHOLDER or re.fullmatch(pattern, str(given)):
            return stored
    return redacted


def _scan(value: Any, key: ConfigKey, name: str) -> Iterator[SecretValue]:
    """Yield every string under `value` with the secrets found in it, if any, and every number that is a password.

    `key` is the path to `value`, and `name` is the name by which it is judged.
    """
    if isinstance(value, dict):
        if name in _TABLES_OF_NAMES:
            return
        # Under `models`, the user chooses the names, and may call a model "auth".
        holds_secrets = _snake_case(name) in _TABLES_OF_SECRETS and key[:-1] != ("models",)
        for part, child in value.items():
            inherits_name = holds_secrets and not _PUBLIC_NAME.search(_snake_case(str(part)))
            yield from _scan(child, (*key, part), name if inherits_name else str(part))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from _scan(child, (*key, index), _list_item_name(value, index, name))
    elif isinstance(value, str):
        yield SecretValue(key, value, secret_spans(name, value))
    elif isinstance(value, int) and value >= 10**5 and re.search(r"(password|passwd|api_?key)$", _snake_case(name)):
        text = str(value)
        yield SecretValue(key, text, [(0, len(text))])


def _list_item_name(items: list[Any], index: int, list_name: str) -> str:
    """Return the name by which an item is judged: the flag before it in a command line, or else the list's name."""
    previous = items[index - 1] if index else None
    follows_a_flag = isinstance(previous, str) and re.fullmatch(r"--\S[^=\s]*", previous)
    if follows_a_flag and not str(items[index]).startswith("--"):
        return str(previous).rpartition(".")[2]
    return list_name


# 3. The secrets that this process knows

MIN_LENGTH = 6
"""A shorter secret is not looked for in other texts, where it would match by chance."""
_IDENTITY_FIELDS = {"id", "group_id", "kind", "source", "task_id", "task_hash", "outcome", "scope", "role", "seat"}
"""A resume and the dashboard rely on these fields of a record, so they stay even if a password is the same word."""

_known: list[str] = []
"""The longest secrets come first, since one may contain another. Other threads read it, so it is replaced whole."""


def remember_secrets(config: Any) -> None:
    """Add the secrets of a config, and those in the environment variables, to the ones that `redact` hides."""
    secrets = [secret for value in find_secrets(config) for secret in value.secrets]
    for name, value in os.environ.items():
        secrets += [value[start:end] for start, end in _url_spans(value)]
        if is_secret(name, value) and len(value) >= 8:
            secrets.append(value)
    remember_secret_values(*secrets)


def remember_secret_values(*secrets: str) -> None:
    """Add the given strings to the secrets that `redact` hides."""
    known = set(_known)
    for secret in secrets:
        for spelling in _spellings(secret):
            if len(spelling) >= MIN_LENGTH and spelling not in PLACEHOLDER:
                known.add(spelling)
    _known[:] = sorted(known, key=len, reverse=True)


def redact(text: str) -> str:
    """Return a message or a log line without the known secrets, and without the secrets of any URL in it."""
    text = _replace_known(text)
    return replace_spans(text, list(_url_spans(text)))


def redact_record(record: Any) -> Any:
    """Return an episode record, or any other JSON value, without the known secrets. All other text stays as it is."""
    if not _known:
        return record
    if isinstance(record, dict):
        return {key: value if _is_identity(key, value) else redact_record(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        # Most items are token ids and log-probabilities, which are not worth a call.
        return [value if isinstance(value, int | float) else redact_record(value) for value in record]
    if isinstance(record, int | float) or record is None or hasattr(record, "tolist"):
        return record
    # Any other object is written to JSON as its text.
    text = str(record)
    redacted = _replace_known(text)
    return record if redacted == text else redacted


def redact_streams() -> None:
    """Redact all that this process prints from now on."""
    sys.stdout = _RedactingStream(sys.stdout)
    sys.stderr = _RedactingStream(sys.stderr)


class _RedactingStream:
    """A wrapper around a text stream that redacts what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # Libraries such as click write bytes to see whether a stream is binary. The real stream answers that.
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_identity(key: Any, value: Any) -> bool:
    return key in _IDENTITY_FIELDS and isinstance(value, str)


def _replace_known(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, PLACEHOLDER)
    return text


def _spellings(secret: str) -> set[str]:
    """Return the forms in which a message may quote a secret."""
    secret = secret.strip()
    return {
        secret,
        secret.removeprefix("Bearer ").removeprefix("Basic "),
        unquote(secret),
        quote(secret, safe="", errors="replace"),
        quote_plus(secret, errors="replace"),
        repr(secret)[1:-1],
        json.dumps(secret)[1:-1],
    }


# 4. Logs that other programs write

_SCRUB_BLOCK_BYTES = 2**22


class LogScrubber:
    """Overwrites the known secrets with stars in a folder of logs, such as those of vLLM or of a worker's subprocess.

    Each file keeps its length, so the program that appends to it is not disturbed. The launcher calls `scrub` at an
    interval, and once more when the run ends.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scrubbed_bytes: dict[Path, int] = {}
        self._lock = threading.Lock()

    def scrub(self) -> None:
        """Scrub what has been added to the logs since the last call."""
        secrets = [secret.encode(errors="replace") for secret in list(_known)]
        if not secrets:
            return
        with self._lock:
            for log in [*self._folder.glob("attempt-*.log"), *self._folder.glob("slurm.log")]:
                with suppress(OSError):
                    self._scrub_new_bytes(log, secrets)

    def _scrub_new_bytes(self, log: Path, secrets: list[bytes]) -> None:
        overlap = max(map(len, secrets))  # A secret may straddle two blocks, or two calls.
        size = log.stat().st_size
        for offset in range(self._scrubbed_bytes.get(log, 0), size, _SCRUB_BLOCK_BYTES):
            start = max(0, offset - overlap)
            with log.open("r+b") as file:
                block = os.pread(file.fileno(), overlap + _SCRUB_BLOCK_BYTES, start)
                scrubbed = block
                for secret in secrets:
                    scrubbed = scrubbed.replace(secret, b"*" * len(secret))
                if scrubbed != block:
                    os.pwrite(file.fileno(), scrubbed, start)
        self._scrubbed_bytes[log] = size
