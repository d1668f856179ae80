"""What stands beside a trained model's weights: its source's files, with what training changed patched in.

Each change goes wherever some reader looks for it: transformers 4 and 5, vLLM, and llama.cpp's converter.
"""

from typing import Any

from ramet.chat.reply_parser import TOOL_PARSER_KEY
from ramet.model.hf.image_processor import patch_processor
from ramet.model.hf.source_files import (
    CONFIG,
    GENERATION_CONFIG,
    NAMED_TEMPLATES,
    PROCESSOR_FILES,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SourceFiles,
)

TEMPLATE = "chat_template.jinja"
PROCESSOR_TEMPLATE = "chat_template.json"
_STALE_KEYS = ("auto_map", "quantization_config", "transformers_weights")
"""They point to code and weights of the source, which do not come along."""


def describe_model(
    source: SourceFiles, hf_model: Any, tokenizer: Any, stop_ids: frozenset[int], dtype: str, tied: bool | None
) -> SourceFiles:
    """Return the files of a whole model.

    `tied` says that its weights hold no head apart from the embedding. With None, the source's word on that stands.
    """
    files = SourceFiles(source)
    if files.json(CONFIG).get("model_type") != hf_model.config.model_type:  # only a part of the source was loaded
        files[CONFIG] = hf_model.config.to_json_string().encode()
    if GENERATION_CONFIG not in files:
        files[GENERATION_CONFIG] = hf_model.generation_config.to_json_string().encode()
    with files.editing(CONFIG) as config:
        _patch_config(config, hf_model, dtype, tied)
    _patch_text_files(files, tokenizer, stop_ids)
    return files


def describe_adapter(source: SourceFiles, tokenizer: Any, stop_ids: frozenset[int]) -> SourceFiles:
    """Return the files of an adapter. With a config.json among them, readers would take it for a whole model."""
    files = SourceFiles(source)
    _patch_text_files(files, tokenizer, stop_ids)
    _name_tokenizer_class(files, tokenizer)
    del files[CONFIG]
    return files


def _patch_config(config: dict[str, Any], hf_model: Any, dtype: str, tied: bool | None) -> None:
    config["architectures"] = [type(hf_model).__name__]
    if "dtype" not in config:
        config["torch_dtype"] = dtype  # the spelling that both transformers 4 and 5 read
    parts = [config[name] for name in hf_model.config.sub_configs if config.get(name)]
    for section in [config, *parts]:
        section.update({key: dtype for key in ("dtype", "torch_dtype") if key in section})
        for key in _STALE_KEYS:
            section.pop(key, None)
    # Readers differ in whether they ask the whole config or its text part, and in what they assume if it is silent.
    if tied is not None:
        for section in _text_sections(config):
            section["tie_word_embeddings"] = tied
    text_section = _text_sections(config)[-1]
    if "vocab_size" in text_section:
        text_section["vocab_size"] = hf_model.config.get_text_config().vocab_size


def _text_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    return [config, config["text_config"]] if config.get("text_config") else [config]


def _patch_text_files(files: SourceFiles, tokenizer: Any, stop_ids: frozenset[int]) -> None:
    eos_token = _taught_end_of_turn(files, tokenizer, stop_ids) or tokenizer.eos_token
    if eos_token is not None:
        _patch_eos_token(files, tokenizer, eos_token)
    _patch_stop_ids(files, stop_ids, tokenizer.convert_tokens_to_ids(eos_token) if eos_token else None)
    _patch_template(files, tokenizer.chat_template)
    patch_processor(files, tokenizer)
    with files.editing(TOKENIZER_CONFIG) as settings:
        saved = tokenizer.init_kwargs.items()
        settings.update({key: value for key, value in saved if key == TOOL_PARSER_KEY or key.startswith("ramet_")})
    if "auto_map" in files.json(TOKENIZER_CONFIG):
        _name_tokenizer_class(files, tokenizer)
    for name in (TOKENIZER_CONFIG, *PROCESSOR_FILES):
        with files.editing(name) as settings:
            for section in [settings, *(value for value in settings.values() if isinstance(value, dict))]:
                section.pop("auto_map", None)


def _name_tokenizer_class(files: SourceFiles, tokenizer: Any) -> None:
    """Name the class that was used, for when transformers cannot choose it as it did for the source."""
    name = type(tokenizer).__name__
    with files.editing(TOKENIZER_CONFIG) as settings:
        # transformers 4 knows the plain class only by its former name, which transformers 5 still takes.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast" if name == "TokenizersBackend" else name


def _taught_end_of_turn(files: SourceFiles, tokenizer: Any, stop_ids: frozenset[int]) -> str | None:
    """Return the token that ends a turn, if a new template has put it in the place of the source's EOS.

    It becomes the EOS, as in published chat models, because llama.cpp does not read a generation config's stop ids.
    """
    if not tokenizer.chat_template or _by_name(tokenizer.chat_template) == _stored_templates(files):
        return None
    text = "".join(_by_name(tokenizer.chat_template).values())
    if tokenizer.eos_token and ("eos_token" in text or tokenizer.eos_token in text):
        return None
    configs = [*_text_sections(files.json(CONFIG)), files.json(GENERATION_CONFIG)]
    known = {token for config in configs for token in _as_list(config.get("eos_token_id"))}
    taught = stop_ids - known - {tokenizer.eos_token_id}
    if len(taught) != 1 or min(taught) not in tokenizer.added_tokens_decoder:
        return None
    return tokenizer.convert_ids_to_tokens(min(taught))


def _patch_eos_token(files: SourceFiles, tokenizer: Any, token: str) -> None:
    if token == _stored_eos_token(files):
        return
    files.set_special_token("eos_token", token)
    # An ordinary token turns special when it becomes the EOS, and llama.cpp looks for the EOS among added tokens only.
    token_id = tokenizer.convert_tokens_to_ids(token)
    if not any(entry["id"] == token_id and entry["special"] for entry in files.json(TOKENIZER).get("added_tokens", [])):
        files.add_tokens({token_id: tokenizer.added_tokens_decoder[token_id]})


def _stored_eos_token(files: SourceFiles) -> str | None:
    """Return the EOS that a tokenizer loads from the files."""
    settings = files.json(TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in settings:
        settings |= files.json(SPECIAL_TOKENS)
    token = settings.get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _patch_stop_ids(files: SourceFiles, stop_ids: frozenset[int], eos_id: int | None) -> None:
    with files.editing(CONFIG) as config, files.editing(GENERATION_CONFIG) as generation:
        sections = [section for section in _text_sections(config) if "eos_token_id" in section]
        known = {token for section in [*sections, generation] for token in _as_list(section.get("eos_token_id"))}
        for section in sections:
            if isinstance(section["eos_token_id"], list):
                section["eos_token_id"] += sorted(stop_ids - known)
            elif eos_id in stop_ids - known:  # it stays a single id, since llama.cpp and some configs take no list
                section["eos_token_id"] = eos_id
        ends = _as_list(generation.get("eos_token_id"))
        if not stop_ids.issubset(ends):
            generation["eos_token_id"] = ends + sorted(stop_ids.difference(ends))


def _as_list(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    return [ids] if isinstance(ids, int) else ids


def _patch_template(files: SourceFiles, template: str | dict[str, str] | None) -> None:
    """Replace every copy of the source's chat templates, unless each is the one that was trained on."""
    templates = _by_name(template)
    holders = [name for name in (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE, *PROCESSOR_FILES) if _template_in(files, name)]
    copies = [_stored_templates(files), *(_template_in(files, name) for name in holders)]
    if not templates or all(copy == templates for copy in copies):
        return
    files.remove([TEMPLATE, f"{NAMED_TEMPLATES}/*"])
    for name, text in templates.items():
        files[TEMPLATE if name == "default" else f"{NAMED_TEMPLATES}/{name}.jinja"] = text.encode()
    several = templates.keys() != {"default"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    for name in {TOKENIZER_CONFIG, *holders}:
        with files.editing(name) as settings:
            settings["chat_template"] = listed if several else templates["default"]
    if several:  # a processor refuses this file beside named templates
        files.remove([PROCESSOR_TEMPLATE])


def _stored_templates(files: SourceFiles) -> dict[str, str]:
    """Return the templates that a tokenizer loads from the files, by name."""
    prefix = f"{NAMED_TEMPLATES}/"
    names = {file: file.removeprefix(prefix).removesuffix(".jinja") for file in files if file.startswith(prefix)}
    if TEMPLATE in files:
        names[TEMPLATE] = "default"
    return {name: files[file].decode() for file, name in names.items()} or _template_in(files, TOKENIZER_CONFIG)


def _template_in(files: SourceFiles, name: str) -> dict[str, str]:
    return _by_name(files.json(name).get("chat_template"))


def _by_name(template: str | dict[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        return template
    return {"default": template} if template else {}
