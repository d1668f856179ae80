"""The config, tokenizer and processor files of the *source model*, which is the model that a run began with.

Exports and checkpoints copy these files, and `export_metadata` patches in what training changed. They are not written
anew with `save_pretrained`, because transformers 5 would rename keys in ways that older readers misread.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ramet.errors import UserError
from ramet.model.adapter import AdapterRecord
from ramet.model.model_files import adapter_base, is_adapter, local_or_cached_folder, metadata_folder, tokenizer_folder

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKENIZER_PATTERNS = (
    "tokenizer*.json",
    SPECIAL_TOKENS,
    ADDED_TOKENS,
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model*",
    "spiece.model",
    "sentencepiece*.model",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    TEMPLATE,
    PROCESSOR_TEMPLATE,
    f"{NAMED_TEMPLATES_FOLDER}/*.jinja",
)

_TOKENIZER_TEST_TEXT = " Two  words,\n12345 naïve 字"
"""Text on which two tokenizers differ if they treat spaces, digits, accents or a BOS token differently."""
_KEYS_SET_BY_SAVING = {"_name_or_path", "architectures", "dtype", "transformers_version"}
"""The keys of `config.json` that transformers changes when it saves a model."""


class SourceFiles(dict[str, bytes]):
    """The content of each file, by its path within the model's folder.

    A run keeps these in memory, so that it can still save after its source model has been moved or replaced.
    """

    @classmethod
    def read(cls, folder: Path, patterns: Iterable[str]) -> "SourceFiles":
        """Read the files in `folder` that match any of the glob patterns."""
        files = cls()
        for pattern in patterns:
            for path in folder.glob(pattern):
                if path.is_file():
                    files[path.relative_to(folder).as_posix()] = path.read_bytes()
        return files

    def write(self, folder: Path) -> None:
        """Write every file into `folder`."""
        for name, content in self.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)

    def json(self, name: str) -> dict[str, Any]:
        """Return the parsed content of a JSON file, or an empty dictionary if there is no such file."""
        return json.loads(self.get(name, b"{}"))

    @contextmanager
    def editing(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the parsed content of a JSON file, to be changed in place.

        If the content is left unchanged, an existing file keeps its exact bytes, and a missing file is not created.
        """
        content = self.json(name)
        yield content
        if content != self.json(name):
            self[name] = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()

    def remove(self, patterns: Iterable[str]) -> None:
        """Remove the files that match any of the glob patterns."""
        for pattern in patterns:
            for name in list(self):
                if fnmatch(name, pattern):
                    del self[name]

    def set_special_token(self, role: str, token: str | None) -> None:
        """Make `token` the special token for a role such as `eos_token`, in each file that names special tokens."""
        with self.editing(TOKENIZER_CONFIG) as settings:
            settings[role] = token
        if SPECIAL_TOKENS in self:
            with self.editing(SPECIAL_TOKENS) as settings:
                settings[role] = token

    def add_tokens(self, tokens: Mapping[int, Any]) -> None:
        """Add transformers' `AddedToken` objects, given by id, to each file that lists added tokens."""
        entries = {token_id: token.__getstate__() for token_id, token in tokens.items()}
        with self.editing(TOKENIZER_CONFIG) as settings:
            if "added_tokens_decoder" in settings:
                settings["added_tokens_decoder"].update({str(token_id): entry for token_id, entry in entries.items()})
        if TOKENIZER in self:
            with self.editing(TOKENIZER) as definition:
                added = {entry["id"]: entry for entry in definition["added_tokens"]}
                for token_id, entry in entries.items():
                    added[token_id] = {"id": token_id} | entry
                definition["added_tokens"] = [added[token_id] for token_id in sorted(added)]
        if ADDED_TOKENS in self or TOKENIZER not in self:
            with self.editing(ADDED_TOKENS) as ids_by_text:
                ids_by_text.update({token.content: token_id for token_id, token in tokens.items()})


def as_id_list(eos_token_id: int | list[int] | None) -> list[int]:
    """Return a config's `eos_token_id`, which may be one id, a list or None, as a list."""
    if eos_token_id is None:
        return []
    return eos_token_id if isinstance(eos_token_id, list) else [eos_token_id]


def portable_tokenizer_class(name: str) -> str:
    """Return a name for this tokenizer class that both transformers 4 and transformers 5 accept."""
    return "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name


def read_source_files(origin: Path) -> SourceFiles:
    """Return the files of the model in `origin`. An adapter or a LoRA checkpoint takes them from its base model."""
    base = lora_base_folder(origin)
    if base is None:
        return read_own_files(origin)
    return _inherit_files(origin, base)


def read_own_files(folder: Path) -> SourceFiles:
    """Return the files that a model folder or a checkpoint holds itself."""
    patterns = [CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES, *TOKENIZER_PATTERNS]
    return SourceFiles.read(metadata_folder(folder), patterns)


def lora_base_folder(folder: Path) -> Path | None:
    """Return the base model of an adapter folder or a LoRA checkpoint, or None if `folder` has its own weights."""
    if is_adapter(folder):
        _, base = adapter_base(folder)
    else:
        record = AdapterRecord.read(folder)
        if record is None:
            return None
        base = record.find_base(folder)
    return None if base == folder else base


def _inherit_files(trained_folder: Path, source_folder: Path) -> SourceFiles:
    """Return the source model's files, adjusted to the tokenizer of a model that was trained from it.

    The trained model's own tokenizer files may have been rewritten by transformers, or be incomplete. So they are used
    only if that tokenizer is more than the source's with tokens added. `export_metadata` patches in the EOS token and
    the chat template later.
    """
    files = read_source_files(source_folder)
    if tokenizer_folder(trained_folder) == tokenizer_folder(source_folder):
        return files
    trained = AutoTokenizer.from_pretrained(tokenizer_folder(trained_folder), trust_remote_code=False)
    original = AutoTokenizer.from_pretrained(tokenizer_folder(source_folder), trust_remote_code=False)
    original_ids = original.added_tokens_decoder.keys()
    new_tokens = {
        token_id: token for token_id, token in trained.added_tokens_decoder.items() if token_id not in original_ids
    }
    extended_vocabulary = original.get_vocab() | {token.content: token_id for token_id, token in new_tokens.items()}
    same_vocabulary = trained.get_vocab() == extended_vocabulary
    if not same_vocabulary or trained.encode(_TOKENIZER_TEST_TEXT) != original.encode(_TOKENIZER_TEST_TEXT):
        files.remove(TOKENIZER_PATTERNS)
        files.update(SourceFiles.read(tokenizer_folder(trained_folder), TOKENIZER_PATTERNS))
        return files

    if new_tokens:
        files.add_tokens(new_tokens)
    for role in ("bos_token", "pad_token", "unk_token"):
        if getattr(trained, role) != getattr(original, role):
            files.set_special_token(role, getattr(trained, role))
    return files


def recover_format_1_files(checkpoint: Path, source_name: str) -> SourceFiles:
    """Return the source files for a checkpoint of format 1, which holds them only as transformers 5 rewrote them.

    They come from the source model if that is still on this machine and has the same architecture. Otherwise the
    checkpoint's own files are used, with the keys that transformers 4 needs put back.
    """
    with suppress(UserError, OSError, ValueError):
        source_folder = local_or_cached_folder(source_name)
        if source_folder and _comparable_config(source_folder) == _comparable_config(checkpoint):
            return _inherit_files(checkpoint, source_folder)

    files = read_own_files(checkpoint)
    with files.editing(CONFIG) as config:
        _add_legacy_rope_keys(config.get("text_config", config))
    with files.editing(TOKENIZER_CONFIG) as settings:
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if "tokenizer_class" in settings:
            settings["tokenizer_class"] = portable_tokenizer_class(settings["tokenizer_class"])
    return files


def _comparable_config(folder: Path) -> dict[str, Any]:
    """Return the model's config as transformers reads it, without the keys that merely saving it would change."""

    def strip(section: dict[str, Any]) -> dict[str, Any]:
        stripped = {}
        for key, value in section.items():
            if key not in _KEYS_SET_BY_SAVING:
                stripped[key] = strip(value) if isinstance(value, dict) else value
        return stripped

    return strip(AutoConfig.from_pretrained(metadata_folder(folder), trust_remote_code=False).to_dict())


def _add_legacy_rope_keys(config: dict[str, Any]) -> None:
    """Add the keys that transformers 4 reads instead of `rope_parameters`."""
    rope = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma3_text":
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            config[key] = rope[key]
    if rope.get("rope_type", "default") != "default":
        # This gets all the parameters, because transformers 5 also prefers `rope_scaling` where it exists.
        config["rope_scaling"] = rope
