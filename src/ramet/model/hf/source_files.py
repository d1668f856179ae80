"""The files of a source model that its exports and checkpoints carry on: its config, tokenizer and processor.

They are copied, and not written anew by transformers, which would respell them so that older readers misread them.

The source's files for a checkpoint of format 1, which holds them only as transformers 5 respelled them.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ramet.errors import UserError
from ramet.model.lora.adapter import base_folder
from ramet.model.model_files import adapter_base, is_adapter, local_or_cached_folder, metadata_folder, tokenizer_folder

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
NAMED_TEMPLATES = "additional_chat_templates"
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOKENIZER_FILES = (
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
    "chat_template.jinja",
    "chat_template.json",
    f"{NAMED_TEMPLATES}/*.jinja",
)
_PROBE = " Two  words,\n12345 naïve 字"


class SourceFiles(dict[str, bytes]):
    """The content of each file, by its path in the model's folder.

    A run holds them in memory, so that it can save even after its source has been moved or replaced.
    """

    @classmethod
    def read(cls, folder: Path, patterns: Iterable[str]) -> "SourceFiles":
        found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
        return cls({file.relative_to(folder).as_posix(): file.read_bytes() for file in found})

    def json(self, name: str) -> dict[str, Any]:
        """Return the content of a JSON file, which is empty if there is no such file."""
        return json.loads(self.get(name, b"{}"))

    @contextmanager
    def editing(self, name: str) -> Iterator[dict[str, Any]]:
        """Yield the content of a JSON file, to be changed in place. A file that is not changed keeps its bytes."""
        content = self.json(name)
        yield content
        if content != self.json(name):
            self[name] = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()

    def set_special_token(self, name: str, token: str | None) -> None:
        """Name a token such as `eos_token` in each file that names them."""
        with self.editing(TOKENIZER_CONFIG) as settings:
            settings[name] = token
        if SPECIAL_TOKENS in self:
            with self.editing(SPECIAL_TOKENS) as settings:
                settings[name] = token

    def add_tokens(self, tokens: Mapping[int, Any]) -> None:
        """Enter transformers' `AddedToken`s, by their ids, in each file that lists added tokens."""
        entries = {token_id: token.__getstate__() for token_id, token in tokens.items()}
        with self.editing(TOKENIZER_CONFIG) as settings:
            settings.get("added_tokens_decoder", {}).update({str(number): entry for number, entry in entries.items()})
        if TOKENIZER in self:
            with self.editing(TOKENIZER) as definition:
                added = {entry["id"]: entry for entry in definition["added_tokens"]}
                added |= {number: {"id": number} | entry for number, entry in entries.items()}
                definition["added_tokens"] = [added[number] for number in sorted(added)]
        if ADDED_TOKENS in self or TOKENIZER not in self:
            with self.editing(ADDED_TOKENS) as ids:
                ids.update({token.content: token_id for token_id, token in tokens.items()})

    def remove(self, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            for name in [name for name in self if fnmatch(name, pattern)]:
                del self[name]

    def write(self, folder: Path) -> None:
        for name, content in self.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def read_source_files(origin: Path) -> SourceFiles:
    """Read the files of a model folder or a checkpoint. An adapter has those of the model that it adapts."""
    base = frozen_base(origin)
    return own_files(origin) if base is None else inherited_files(origin, base)


def frozen_base(folder: Path) -> Path | None:
    """Return the model that an adapter folder or a LoRA checkpoint sits on, if that is in another folder."""
    base = adapter_base(folder)[1] if is_adapter(folder) else base_folder(folder)
    return None if base == folder else base


def own_files(folder: Path) -> SourceFiles:
    patterns = [CONFIG, GENERATION_CONFIG, *PROCESSOR_FILES, *TOKENIZER_FILES]
    return SourceFiles.read(metadata_folder(folder), patterns)


def inherited_files(folder: Path, source: Path) -> SourceFiles:
    """Return the files of `source` for the model in `folder`, which was trained from it.

    The tokenizer files in `folder` may be respelled or incomplete, so they are taken only if its tokenizer is more
    than the source's with some tokens added. The EOS and the template are left to be patched in.
    """
    files = read_source_files(source)
    if tokenizer_folder(folder) == tokenizer_folder(source):
        return files
    trained = AutoTokenizer.from_pretrained(tokenizer_folder(folder), trust_remote_code=False)
    original = AutoTokenizer.from_pretrained(tokenizer_folder(source), trust_remote_code=False)
    known = original.added_tokens_decoder
    added = {number: token for number, token in trained.added_tokens_decoder.items() if number not in known}
    extended = original.get_vocab() | {token.content: number for number, token in added.items()}
    if trained.get_vocab() != extended or trained.encode(_PROBE) != original.encode(_PROBE):
        files.remove(TOKENIZER_FILES)
        files.update(SourceFiles.read(tokenizer_folder(folder), TOKENIZER_FILES))
        return files
    if added:
        files.add_tokens(added)
    for name in ("bos_token", "pad_token", "unk_token"):
        if getattr(trained, name) != getattr(original, name):
            files.set_special_token(name, getattr(trained, name))
    return files


_SET_BY_SAVING = {"_name_or_path", "architectures", "dtype", "transformers_version"}


def recover_source_files(checkpoint: Path, source_name: str) -> SourceFiles:
    """Take them from the model that the run began with if that is still here, or else respell the checkpoint's."""
    with suppress(UserError, OSError, ValueError):
        source = local_or_cached_folder(source_name)
        if source and _architecture(source) == _architecture(checkpoint):
            return inherited_files(checkpoint, source)
    files = own_files(checkpoint)
    with files.editing(CONFIG) as config:
        _respell_rope(config.get("text_config", config))
    with files.editing(TOKENIZER_CONFIG) as settings:
        if isinstance(settings.get("extra_special_tokens"), list):
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
        if settings.get("tokenizer_class") == "TokenizersBackend":
            settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    return files


def _architecture(folder: Path) -> dict[str, Any]:
    def settings(section: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in section.items() if key not in _SET_BY_SAVING}
        return {key: settings(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return settings(AutoConfig.from_pretrained(metadata_folder(folder), trust_remote_code=False).to_dict())


def _respell_rope(config: dict[str, Any]) -> None:
    """Add the keys that transformers 4 reads in place of `rope_parameters`."""
    rope = config.get("rope_parameters") or {}
    if config["model_type"] == "gemma3_text":
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    config.update({key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope})
    if rope.get("rope_type", "default") != "default":
        config["rope_scaling"] = rope  # all of it, since transformers 5 prefers this key too
