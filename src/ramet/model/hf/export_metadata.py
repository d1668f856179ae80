"""The files that go beside the weights in an export or a checkpoint: the config, the tokenizer and the chat template.

They start as the files of the source model, which is the model that the run began with (see `source_files`). This
module patches in what training changed: the dtype, the tie between embedding and head, the chat template and the tokens
that end a reply. Readers disagree on where to look for these, so each change is written to every place that
transformers 4, transformers 5, vLLM or llama.cpp's converter reads.
"""

from typing import Any

from ramet.chat.reply_parser import TOOL_PARSER_KEY
from ramet.model.hf.image_processor import patch_processor
from ramet.model.hf.source_files import (
    CONFIG,
    GENERATION_CONFIG,
    NAMED_TEMPLATES_FOLDER,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATE,
    SPECIAL_TOKENS,
    TEMPLATE,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SourceFiles,
    as_id_list,
    portable_tokenizer_class,
)

_STALE_CONFIG_KEYS = ("auto_map", "quantization_config", "transformers_weights")
"""Config keys that refer to the source model's code and weight files, which an export does not include."""


def model_metadata(
    source: SourceFiles, hf_model: Any, tokenizer: Any, stop_ids: frozenset[int], dtype: str, tied: bool | None
) -> SourceFiles:
    """Return a patched copy of the source files, for a whole model.

    `tied` says whether the saved weights use the embedding as the head. With None, the source's setting is kept.
    """
    files = SourceFiles(source)
    # The types differ if only a part of the source model was loaded, such as the decoder of a multimodal model.
    if files.json(CONFIG).get("model_type") != hf_model.config.model_type:
        files[CONFIG] = hf_model.config.to_json_string().encode()
    if GENERATION_CONFIG not in files:
        files[GENERATION_CONFIG] = hf_model.generation_config.to_json_string().encode()
    with files.editing(CONFIG) as config:
        _patch_config(config, hf_model, dtype, tied)
    _patch_chat_settings(files, tokenizer, stop_ids)
    return files


def adapter_metadata(source: SourceFiles, tokenizer: Any, stop_ids: frozenset[int]) -> SourceFiles:
    """Return a patched copy of the source files, for a LoRA adapter."""
    files = SourceFiles(source)
    _patch_chat_settings(files, tokenizer, stop_ids)
    # With a config.json, readers would take the adapter for a whole model. Without one, they need the tokenizer class.
    _set_tokenizer_class(files, tokenizer)
    del files[CONFIG]
    return files


def _patch_config(config: dict[str, Any], hf_model: Any, dtype: str, tied: bool | None) -> None:
    """Make the content of `config.json` describe the saved weights."""
    config["architectures"] = [type(hf_model).__name__]
    if "dtype" not in config:
        config["torch_dtype"] = dtype  # Both transformers 4 and 5 read this spelling.
    sub_configs = [config[name] for name in hf_model.config.sub_configs if config.get(name)]
    for section in [config, *sub_configs]:
        for key in ("dtype", "torch_dtype"):
            if key in section:
                section[key] = dtype
        for key in _STALE_CONFIG_KEYS:
            section.pop(key, None)
    # Readers differ in whether they ask the outer config or the text config, and in their default, so both are set.
    if tied is not None:
        for section in _text_sections(config):
            section["tie_word_embeddings"] = tied
    text_config = _text_sections(config)[-1]
    if "vocab_size" in text_config:
        text_config["vocab_size"] = hf_model.config.get_text_config().vocab_size


def _text_sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the parts of a config that can hold the decoder's settings: the top level, and then any `text_config`."""
    return [config, config["text_config"]] if config.get("text_config") else [config]


def _patch_chat_settings(files: SourceFiles, tokenizer: Any, stop_ids: frozenset[int]) -> None:
    """Write the EOS token, the stop ids, the chat template and the renderer's settings that the run trained with."""
    eos_token = _new_end_of_turn_token(files, tokenizer, stop_ids) or tokenizer.eos_token
    if eos_token is not None:
        _patch_eos_token(files, tokenizer, eos_token)
    eos_id = tokenizer.convert_tokens_to_ids(eos_token) if eos_token else None
    _patch_stop_ids(files, stop_ids, eos_id)
    _patch_templates(files, _templates_by_name(tokenizer.chat_template))
    patch_processor(files, tokenizer)
    # The renderer leaves its own settings, such as the tool parser, among the tokenizer's arguments.
    with files.editing(TOKENIZER_CONFIG) as settings:
        for key, value in tokenizer.init_kwargs.items():
            if key == TOOL_PARSER_KEY or key.startswith("ramet_"):
                settings[key] = value
    _remove_custom_code_references(files, tokenizer)


def _remove_custom_code_references(files: SourceFiles, tokenizer: Any) -> None:
    """Remove the `auto_map` entries of the tokenizer and the processor, which name code that is not copied."""
    if "auto_map" in files.json(TOKENIZER_CONFIG):
        _set_tokenizer_class(files, tokenizer)
    for name in (TOKENIZER_CONFIG, *PROCESSOR_FILES):
        with files.editing(name) as settings:
            subsections = [value for value in settings.values() if isinstance(value, dict)]
            for section in [settings, *subsections]:
                section.pop("auto_map", None)


def _set_tokenizer_class(files: SourceFiles, tokenizer: Any) -> None:
    """Name the class that the run used, for files from which transformers could no longer work it out."""
    with files.editing(TOKENIZER_CONFIG) as settings:
        settings["tokenizer_class"] = portable_tokenizer_class(type(tokenizer).__name__)


def _new_end_of_turn_token(files: SourceFiles, tokenizer: Any, stop_ids: frozenset[int]) -> str | None:
    """Return the token with which a new chat template ends turns instead of the source's EOS, if there is one.

    That token becomes the EOS, as in published chat models, because llama.cpp ignores a generation config's stop ids.
    """
    templates = _templates_by_name(tokenizer.chat_template)
    if not templates or templates == _stored_templates(files):
        return None
    template_text = "".join(templates.values())
    if tokenizer.eos_token and ("eos_token" in template_text or tokenizer.eos_token in template_text):
        return None
    source_stop_ids = _eos_ids([*_text_sections(files.json(CONFIG)), files.json(GENERATION_CONFIG)])
    new_stop_ids = stop_ids - source_stop_ids - {tokenizer.eos_token_id}
    if len(new_stop_ids) != 1:
        return None
    (token_id,) = new_stop_ids
    if token_id not in tokenizer.added_tokens_decoder:
        return None
    return tokenizer.convert_ids_to_tokens(token_id)


def _patch_eos_token(files: SourceFiles, tokenizer: Any, token: str) -> None:
    """Make `token` the EOS token in the tokenizer's files."""
    if token == _stored_eos_token(files):
        return
    files.set_special_token("eos_token", token)
    # An ordinary token turns special when it becomes the EOS, and llama.cpp looks for the EOS only among added tokens.
    token_id = tokenizer.convert_tokens_to_ids(token)
    added_tokens = files.json(TOKENIZER).get("added_tokens", [])
    if not any(entry["id"] == token_id and entry["special"] for entry in added_tokens):
        files.add_tokens({token_id: tokenizer.added_tokens_decoder[token_id]})


def _stored_eos_token(files: SourceFiles) -> str | None:
    """Return the EOS token that transformers would load from the files."""
    settings = files.json(TOKENIZER_CONFIG)
    if "added_tokens_decoder" not in settings:
        settings |= files.json(SPECIAL_TOKENS)
    token = settings.get("eos_token")
    return token["content"] if isinstance(token, dict) else token


def _patch_stop_ids(files: SourceFiles, stop_ids: frozenset[int], eos_id: int | None) -> None:
    """Add the stop ids to `eos_token_id` in the generation config, and in the model's config as far as it allows."""
    with files.editing(CONFIG) as config, files.editing(GENERATION_CONFIG) as generation_config:
        sections = [section for section in _text_sections(config) if "eos_token_id" in section]
        new_stop_ids = stop_ids - _eos_ids([*sections, generation_config])
        for section in sections:
            if isinstance(section["eos_token_id"], list):
                section["eos_token_id"] += sorted(new_stop_ids)
            elif eos_id in new_stop_ids:
                # A single id stays single, because llama.cpp and some config classes do not accept a list.
                section["eos_token_id"] = eos_id
        listed_ids = as_id_list(generation_config.get("eos_token_id"))
        unlisted_ids = stop_ids.difference(listed_ids)
        if unlisted_ids:
            generation_config["eos_token_id"] = listed_ids + sorted(unlisted_ids)


def _eos_ids(configs: list[dict[str, Any]]) -> set[int]:
    """Return every id that any of these configs has as its `eos_token_id`."""
    return {token_id for config in configs for token_id in as_id_list(config.get("eos_token_id"))}


def _patch_templates(files: SourceFiles, templates: dict[str, str]) -> None:
    """Replace every copy of the source's chat templates with `templates`, unless all copies already equal them."""
    json_files = (TOKENIZER_CONFIG, PROCESSOR_TEMPLATE, *PROCESSOR_FILES)
    files_with_template = [name for name in json_files if _templates_in_json(files, name)]
    copies = [_stored_templates(files), *(_templates_in_json(files, name) for name in files_with_template)]
    if not templates or all(copy == templates for copy in copies):
        return

    files.remove([TEMPLATE, f"{NAMED_TEMPLATES_FOLDER}/*"])
    for name, text in templates.items():
        path = TEMPLATE if name == "default" else f"{NAMED_TEMPLATES_FOLDER}/{name}.jinja"
        files[path] = text.encode()

    has_named_templates = templates.keys() != {"default"}
    template_list = [{"name": name, "template": text} for name, text in templates.items()]
    for name in {TOKENIZER_CONFIG, *files_with_template}:
        with files.editing(name) as settings:
            settings["chat_template"] = template_list if has_named_templates else templates["default"]
    if has_named_templates:
        files.remove([PROCESSOR_TEMPLATE])  # A processor refuses to load this file beside named templates.


def _stored_templates(files: SourceFiles) -> dict[str, str]:
    """Return the chat templates that transformers would load from the files, by name. `.jinja` files take priority."""
    prefix = f"{NAMED_TEMPLATES_FOLDER}/"
    templates = {}
    for path, content in files.items():
        if path.startswith(prefix):
            templates[path.removeprefix(prefix).removesuffix(".jinja")] = content.decode()
    if TEMPLATE in files:
        templates["default"] = files[TEMPLATE].decode()
    return templates or _templates_in_json(files, TOKENIZER_CONFIG)


def _templates_in_json(files: SourceFiles, name: str) -> dict[str, str]:
    return _templates_by_name(files.json(name).get("chat_template"))


def _templates_by_name(chat_template: str | dict[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    """Convert any form that a `chat_template` value can have to a dictionary. A lone template is named "default"."""
    if isinstance(chat_template, list):
        return {entry["name"]: entry["template"] for entry in chat_template}
    if isinstance(chat_template, dict):
        return chat_template
    return {"default": chat_template} if chat_template else {}
