"""Keeps secrets out of what ramet stores and shows.

`detection` decides which values are secrets, `configs` takes them out of a config, `known` hides those of this process
wherever a text repeats them, and `logs` does so in what other processes have written.

Which values are secrets, judged by the name that they stand under and by how they look.

A value that is wrongly taken for one is still used as given. It is only not stored, so a resume asks for it again.

The secrets in a config, which is given here as JSON values.

The secrets that this process has been given, and hiding them wherever a text repeats one.

Hides secrets in the logs that other programs write themselves, such as vLLM or an environment's subprocess.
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

#


PLACEHOLDER = "<secret-not-stored>"
TextSpan = tuple[int, int]

_ALWAYS_SECRET = re.compile(
    r"(password|passwd|passphrase|api_?key|api_?token|(^|_)(credential|creds|authorization|auth|cookie|bearer|jwt)"
    r"|_(pwd|pat|secret)|(db|smtp|ftp|redis|proxy|user)_pass|webhook(_url)?"
    r"|(access|secret|private|auth|license|subscription|app|client|master|admin|signing|encryption|account|service"
    r"|session|refresh|bearer|bot|hf|hub|github|gh|slack|openai|anthropic|wandb)_?(key|token))s?(_\d+)?$"
)
_ABOUT_DATA = re.compile(
    r"(^|_)(eos|bos|eot|pad|unk|sep|cls|mask|stop|start|end|special|image|video|think|thinking|target|answer|question"
    r"|prompt|text|input|output|label|id|sort|cache|column|field|reward|score|metric|task|group|split|primary|public"
    r"|solution|completion|response|message|messages|yes|no|good|bad|step|max|min|num|idempotency)_(key|token)s?$"
)
_STAND_INS = {"", "empty", "none", "null", "dummy", "unused", "true", "false", "basic", "bearer", "oauth", "oauth2"}
_PLAIN_WORD = re.compile(r"([A-Z]?[a-z]+([A-Z][a-z]+)*|[A-Z]+)?\d{0,4}[a-zA-Z]?")
_NUMBER = re.compile(r"[\d_.e+]+")
_VENDOR_KEY = re.compile(
    r"(?<![\w-])(sk-[\w-]{20,}|(hf|ghp|gho|ghs|gsk)_[A-Za-z0-9]{30,}|github_pat_\w{30,}|xox[abp]-[\w-]{20,}"
    r"|AIza[\w-]{35}|AKIA[A-Z0-9]{16})"
)
_URL = re.compile(r"://[^\s\"'<>]+")
_USERINFO = re.compile(r"://([^:/?#@]*)(?::([^/]*))?@")
_PARAMETER = re.compile(r"[?&;#]([\w.%-]{1,64})=([^&;#]*[^&;#.,:)\]])")
_SECRET_PARAMETERS = {"key", "token", "secret", "sig", "signature", "code", "pass", "pwd", "appid"}
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{1,64})(?=(?:["']?[ ]?[=:][ ]?|(?P<spaced>[ ]))(?:(?:Bearer|Basic|Token)[ ])?"""
    r"""(?:"(?P<double>[^"\n]{1,4096})"|'(?P<single>[^'\n]{1,4096})'|(?P<bare>[^\s"',;&=<{\[][^\s"',;&})\]]{0,4095})))"""
)


def is_secret(name: str, value: str) -> bool:
    """Return whether the whole of `value` is a secret, given the key, flag or variable that it stands under."""
    name = snake_case(name)
    if value.lower() in _STAND_INS or value.startswith("$"):
        return False
    if value.startswith("/") and os.path.exists(value):
        return False
    if name.endswith("tokens") and (_NUMBER.fullmatch(value) or _is_a_name(value)):
        return False
    if _ALWAYS_SECRET.search(name):
        return True
    if _ABOUT_DATA.search(name) or not re.fullmatch(r"(Bearer )?[!-;=-Z^-z~]{6,}", value):
        return False
    if re.search(r"(^|_)(token|secret)s?$", name):
        return not re.fullmatch(r"[A-Za-z][a-z]{,9}|\d{,9}|\W+", value)  # A game may have a secret word or number.
    return bool(re.search(r"(^|_)(keys?|pass)$", name)) and not _is_a_name(value)


def snake_case(name: str) -> str:
    return re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower().strip("_")


def secret_spans(name: str, text: str) -> list[TextSpan]:
    """Find the secrets in a value of a config. It may be one, or be a URL, a command or some JSON that holds some."""
    if is_secret(name, text):
        return [(0, len(text))]
    if name == "chat_template":
        return []
    vendor_keys = [match.span() for match in _VENDOR_KEY.finditer(text) if re.search(r"\d|[A-Z]", match[0])]
    return [*vendor_keys, *url_spans(text), *_assigned_spans(text)]


def url_spans(text: str) -> Iterator[TextSpan]:
    """Find the passwords and the secret parameters of the URLs in a text."""
    for url in _URL.finditer(text):
        if user := _USERINFO.match(text, *url.span()):
            if user[2]:
                yield user.span(2)
            if user[1] and not user[2] and text.endswith(("http", "https"), 0, url.start()):
                yield user.span(1)  # A token may stand in for the user's name.
        for parameter in _PARAMETER.finditer(text, *url.span()):
            name = snake_case(parameter[1])
            if name in _SECRET_PARAMETERS or name.endswith("_signature") or is_secret(name, unquote(parameter[2])):
                yield parameter.span(2)


def replace_spans(text: str, spans: list[TextSpan]) -> str:
    pieces: list[str] = []
    done = 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], PLACEHOLDER]
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def _assigned_spans(text: str) -> Iterator[TextSpan]:
    """Find such as `HF_TOKEN=value`, `"api_key": "value"`, `--password value` and `Authorization: Bearer value`."""
    for match in _ASSIGNMENT.finditer(text):
        group = next(group for group in ("double", "single", "bare") if match[group])
        is_flag = match["name"].startswith("--")
        if match["spaced"] and not is_flag:
            continue
        is_prose = group == "bare" and not is_flag and text[match.start(group) - 1] == " " and _is_prose(match[group])
        if not is_prose and is_secret(match["name"], match[group]):
            yield match.span(group)


def _is_prose(value: str) -> bool:
    return re.fullmatch(r"[A-Za-z][a-z]*\W*", value) is not None


def _is_a_name(value: str) -> bool:
    """Return whether it reads like the name of a column or a file, such as `question`, `sentence1` or `gpt4_answer`."""
    if value.startswith(("sk-", "sk_", "hf_")) or re.search(
        r"^[A-Z]{4,}\d+$|-\d{3}|(?i:-(key|secret)|secret[-\d])", value
    ):
        return False
    return all(_PLAIN_WORD.fullmatch(word) for word in re.split(r"[_./:-]", value))


ConfigKey = tuple[str | int, ...]

_TABLES_OF_SECRETS = {"credentials", "creds", "auth", "secrets", "api_keys", "passwords", "cookies"}
_BESIDE_A_SECRET = re.compile(r"(^|_)(type|method|scheme|user|username|name|id|url|host|region|file|path|var|env)$")
_TABLES_OF_NAMES = {"headers_from_env", "columns"}
"""Their values name variables or columns."""
PASSTHROUGH_TABLES = {"args", "taskset", "agent", "extra_body", "kwargs", "vllm", "vllm_command", "headers"}
"""The parts of a config that ramet passes on to other code, with whatever the user has put in them."""


@dataclass(frozen=True)
class SecretValue:
    """A value of a config that is a secret, or holds some."""

    key: ConfigKey
    text: str
    spans: list[TextSpan]

    @property
    def secrets(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


def find_secrets(config: Any) -> list[SecretValue]:
    values = list(_values(config, (), ""))
    found = [secret for value in values for secret in value.secrets]
    # A key that is repeated under another name is still a key. A common word that serves as a password is not.
    distinctive = {secret for secret in found if len(secret) >= 6 and not secret.isalpha() and secret != PLACEHOLDER}
    for value in values:
        if PASSTHROUGH_TABLES.intersection(value.key):
            for secret in distinctive:
                value.spans.extend(match.span() for match in re.finditer(re.escape(secret), value.text))
    return [value for value in values if value.spans]


def without_secrets(config: Any) -> Any:
    """Return a copy of a config, or of a command line, with a placeholder for each secret."""
    replacements = {value.key: replace_spans(value.text, value.spans) for value in find_secrets(config)}

    def copy(value: Any, key: ConfigKey) -> Any:
        if isinstance(value, dict):
            return {name: copy(child, (*key, name)) for name, child in value.items()}
        if isinstance(value, list):
            return [copy(child, (*key, index)) for index, child in enumerate(value)]
        return replacements.get(key, value)

    return copy(config, ())


def comparable_configs(stored: Any, config: Any) -> tuple[Any, Any]:
    """Return two configs without their secrets, so that a rotated key is no difference between them."""
    stored = without_secrets(stored)
    return stored, _hidden_as_in(stored, config, without_secrets(config))


def _hidden_as_in(stored: Any, given: Any, hidden: Any) -> Any:
    """What is given in a secret's place is accepted even if it does not look like one."""
    if isinstance(stored, dict) and isinstance(given, dict):
        return {key: _hidden_as_in(stored.get(key), given[key], hidden[key]) for key in given}
    if isinstance(stored, list) and isinstance(given, list) and len(stored) == len(given):
        return list(map(_hidden_as_in, stored, given, hidden))
    if isinstance(stored, str) and PLACEHOLDER in stored and isinstance(given, str | int):
        pattern = r"[^\s&]+".join(map(re.escape, stored.split(PLACEHOLDER)))
        return stored if stored == PLACEHOLDER or re.fullmatch(pattern, str(given)) else hidden
    return hidden


def _values(value: Any, key: ConfigKey, name: str) -> Iterator[SecretValue]:
    """Yield every text, and every number that is long enough to be a password. `name` is what it stands under."""
    if isinstance(value, dict):
        if name in _TABLES_OF_NAMES:
            return
        holds_secrets = snake_case(name) in _TABLES_OF_SECRETS and key[:-1] != ("models",)
        for part, child in value.items():
            inherits = holds_secrets and not _BESIDE_A_SECRET.search(snake_case(str(part)))
            yield from _values(child, (*key, part), name if inherits else str(part))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            before = value[index - 1] if index else None
            follows_a_flag = isinstance(before, str) and re.fullmatch(r"--\S[^=\s]*", before)
            is_its_value = follows_a_flag and not str(child).startswith("--")
            yield from _values(child, (*key, index), str(before).rpartition(".")[2] if is_its_value else name)
    elif isinstance(value, str):
        yield SecretValue(key, value, secret_spans(name, value))
    elif isinstance(value, int) and value >= 10**5 and re.search(r"(password|passwd|api_?key)$", snake_case(name)):
        yield SecretValue(key, str(value), [(0, len(str(value)))])


MIN_LENGTH = 6
"""A shorter secret is not looked for in other texts, where it would match by chance."""
_READ_BACK = {"id", "group_id", "kind", "source", "task_id", "task_hash", "outcome", "scope", "role", "seat"}
"""The fields of a record that a resume or the dashboard goes by. A password may be the same word as one of them."""

_known: list[str] = []
"""The longest come first, since one may hold another. Other threads read it, so it is replaced whole."""


def remember_secrets(config: Any) -> None:
    """Learn the secrets of a config, and those in the environment's variables."""
    secrets = [secret for value in find_secrets(config) for secret in value.secrets]
    for name, value in os.environ.items():
        secrets += [value[start:end] for start, end in url_spans(value)]
        if is_secret(name, value) and len(value) >= 8:
            secrets.append(value)
    remember_secret_values(*secrets)


def remember_secret_values(*secrets: str) -> None:
    spellings = {spelling for secret in secrets for spelling in _spellings(secret) if len(spelling) >= MIN_LENGTH}
    new = {spelling for spelling in spellings if spelling not in PLACEHOLDER}
    _known[:] = sorted(new.union(_known), key=len, reverse=True)


def known_secrets() -> list[str]:
    return list(_known)


def redact(text: str) -> str:
    """Return a message or a line of a log without the known secrets, and without those of any URL in it."""
    text = _without_known(text)
    return replace_spans(text, list(url_spans(text)))


def redact_record(record: Any) -> Any:
    """Return an episode, or other JSON values, without the known secrets. All other text stays as it is."""
    if not _known:
        return record
    if isinstance(record, dict):
        return {key: value if _is_read_back(key, value) else redact_record(value) for key, value in record.items()}
    if isinstance(record, list | tuple):
        return [value if isinstance(value, int | float) else redact_record(value) for value in record]
    if isinstance(record, int | float) or record is None or hasattr(record, "tolist"):
        return record
    # JSON gets any other object as its text.
    redacted = _without_known(str(record))
    return record if redacted == str(record) else redacted


def redact_streams() -> None:
    """Redact all that this process prints from now on."""
    sys.stdout = _RedactingStream(sys.stdout)
    sys.stderr = _RedactingStream(sys.stderr)


class _RedactingStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_read_back(key: Any, value: Any) -> bool:
    return key in _READ_BACK and isinstance(value, str)


def _without_known(text: str) -> str:
    for secret in _known:
        text = text.replace(secret, PLACEHOLDER)
    return text


def _spellings(secret: str) -> set[str]:
    """Return the ways in which a message may quote it: in a `repr`, in JSON or in a URL, and without its scheme."""
    secret = secret.strip()
    plain = {secret, unquote(secret), secret.removeprefix("Bearer ").removeprefix("Basic ")}
    quoted = {quote(secret, safe="", errors="replace"), quote_plus(secret, errors="replace")}
    return plain | quoted | {repr(secret)[1:-1], json.dumps(secret)[1:-1]}


BLOCK_BYTES = 2**22


class LogScrubber:
    """Writes stars over each secret. The file keeps its length, so whoever appends to it is not disturbed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._scrubbed: dict[Path, int] = {}
        """How many bytes of each log have been looked at."""
        self._working = threading.Lock()

    def scrub(self) -> None:
        secrets = [secret.encode(errors="replace") for secret in known_secrets()]
        if not secrets:
            return
        with self._working:
            for log in [*self._folder.glob("attempt-*.log"), *self._folder.glob("slurm.log")]:
                with suppress(OSError):
                    self._scrub_new_bytes(log, secrets)

    def _scrub_new_bytes(self, log: Path, secrets: list[bytes]) -> None:
        overlap = max(map(len, secrets))
        size = log.stat().st_size
        for done in range(self._scrubbed.get(log, 0), size, BLOCK_BYTES):
            start = max(0, done - overlap)
            with log.open("r+b") as file:
                block = os.pread(file.fileno(), overlap + BLOCK_BYTES, start)
                scrubbed = block
                for secret in secrets:
                    scrubbed = scrubbed.replace(secret, b"*" * len(secret))
                if scrubbed != block:
                    os.pwrite(file.fileno(), scrubbed, start)
        self._scrubbed[log] = size


def secret_variable_name(config: Any, key: ConfigKey) -> str:
    name = snake_case("_".join(flag_parts(config, key))).upper()
    return "RAMET_SECRET_" + name.encode("ascii", "backslashreplace").decode().replace("\\", "")


def flag_parts(config: Any, key: ConfigKey) -> list[str]:
    """Return the parts of a key as a flag has them, which names an item of a list by its `name` if it has one."""
    labels = []
    for part in key:
        config = config[part]
        is_named = isinstance(part, int) and isinstance(config, dict) and "name" in config
        labels.append(str(config["name"] if is_named else part))
    return labels
