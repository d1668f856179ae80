"""The `[renderer]` table, from the command line to the renderer."""

import json

import pytest
from transformers import AutoTokenizer

from ramet.chat.config import RendererConfig
from ramet.chat.prompts import PromptOptions
from ramet.chat.renderer import build_renderer
from ramet.config.loader import load_arguments, load_dict
from ramet.errors import UserError
from ramet.options import Options
from tests.chat.templates import AGENT, PLAIN, TOOLS, renderer_for, source, supervised, tokenizer_for
from tests.tiny import REAL_MODEL

CHATML = ["<|im_start|>", "<|im_end|>"]
CUSTOM = """
from renderers import Qwen3RendererConfig
from renderers.qwen3 import Qwen3Renderer

class Shouting(Qwen3Renderer):
    config_class = Qwen3RendererConfig

    def render_ids(self, messages, **options):
        return super().render_ids([m | {"content": m["content"].replace(".", "!")} for m in messages], **options)
"""


class Root(Options):
    renderer: RendererConfig = RendererConfig()


def build(tokenizer, **options):
    return build_renderer(RendererConfig(**options), tokenizer, frozenset())


def test_plain_keys_and_flags_are_typed_template_arguments_that_survive_saving(tmp_path):
    (tmp_path / "chat.jinja").write_text("")
    (tmp_path / "a.toml").write_text('[renderer]\nenable_thinking = true\neffort = "low"\nchat_template = "chat.jinja"')
    flags = ["--renderer.enable-thinking", "false", "--renderer.budget", "12"]
    config = load_arguments(Root, ["@", str(tmp_path / "a.toml"), *flags])
    assert config.renderer.args == {"enable_thinking": False, "effort": "low", "budget": 12}
    assert config.renderer.chat_template == str(tmp_path / "chat.jinja")
    assert load_dict(Root, config.model_dump(mode="json")) == config


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"chat_templte": "x"}, "Did you mean chat_template"),
        ({"name": "custom"}, "go together"),
        ({"import_path": "a.B"}, "go together"),
    ],
)
def test_a_bad_table_is_refused_before_any_model_loads(table, message):
    with pytest.raises(UserError, match=message):
        load_dict(Root, {"renderer": table})


def test_arguments_reach_the_template_and_a_rows_own_come_first():
    renderer = renderer_for("qwen3", enable_thinking=False)
    assert renderer.decode(renderer.prompt_ids(PLAIN[:1], None, 100)).endswith("assistant\n<think>\n\n</think>\n\n")
    assert supervised(renderer, PLAIN[:2], enable_thinking=None) == [["Welcome.<|im_end|>"]]
    assert supervised(renderer, PLAIN[:2], enable_thinking=True) == [["<think>\n\n</think>\n\nWelcome.<|im_end|>"]]
    assert supervised(renderer, PLAIN[:2], reasoning_effort="high") == [["Welcome.<|im_end|>"]]
    with pytest.raises(UserError, match="never reads enable_thinkng"):
        supervised(renderer, PLAIN[:2], enable_thinkng=True)


def test_an_argument_that_the_template_never_reads_is_refused():
    with pytest.raises(UserError, match=r'renderer\.enable_thinkng: .* Did you mean "enable_thinking"\?'):
        renderer_for("qwen3", enable_thinkng=False)


def test_a_base_model_is_given_a_template_and_an_eos_that_are_saved(tmp_path):
    (tmp_path / "chat.jinja").write_text(source("smollm2"), encoding="utf-8-sig", newline="\r\n")
    base = tokenizer_for(None, specials=CHATML)
    renderer = build(base, chat_template=str(tmp_path / "chat.jinja"), eos_token="<|im_end|>")
    assert supervised(renderer, PLAIN) == [["Welcome.<|im_end|>", "Goodbye.<|im_end|>"]]
    renderer.tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert (saved.chat_template, saved.eos_token, len(saved)) == (source("smollm2"), "<|im_end|>", len(base))


def test_a_template_comes_from_a_model_folder_or_the_hub(tmp_path):
    named = [{"name": "default", "template": source("smollm2")}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    for location in (str(tmp_path), REAL_MODEL):
        renderer = build(tokenizer_for(None, specials=CHATML), chat_template=location)
        assert supervised(renderer, PLAIN[:2]) == [["Welcome.<|im_end|>"]]


@pytest.mark.parametrize(
    ("options", "text", "message"),
    [
        ({"eos_token": "<|im_end|>"}, "", "not in the vocabulary"),
        ({"chat_template": "chat.jinja"}, source("smollm2"), r"<\|im_end\|>, which is not a token"),
        ({"chat_template": "chat.jinja"}, "\n{% for %}", "not valid Jinja: line 2"),
        ({"chat_template": "chat.jinja"}, "{{ raise_exception('Never.') }}", "Never"),
        ({"chat_template": "chat.jinja"}, "", "holds no chat template"),
        ({"chat_template": "other.jinja"}, "", "there is no file"),
        ({"name": "qwen33"}, "", "qwen3"),
        ({"name": "qwen3"}, "", "cannot be set up for this model"),
        ({"name": "qwen3", "enable_thinkng": False}, "", 'Did you mean "enable_thinking"'),
        ({"name": "custom", "import_path": "json.JSONDecoder"}, "", "must set config_class"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_are_named(options, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "chat.jinja").write_text(text)
    with pytest.raises(UserError, match=message):
        build(tokenizer_for(None), **options)


@pytest.fixture
def qwen3_base():
    tags = [f"<{slash}{name}>" for name in ("think", "tool_call", "tool_response") for slash in ("", "/")]
    return tokenizer_for(None, eos="<|endoftext|>", specials=CHATML + tags)


def test_a_packaged_renderer_trains_what_the_template_does(qwen3_base):
    assert supervised(build(qwen3_base, name="qwen3"), AGENT, TOOLS) == supervised(renderer_for("qwen3"), AGENT, TOOLS)


def test_a_packaged_renderer_is_saved_with_its_arguments(qwen3_base, tmp_path):
    build(qwen3_base, name="qwen3", enable_thinking=False).tokenizer.save_pretrained(tmp_path)
    loaded = build(AutoTokenizer.from_pretrained(tmp_path))
    hf_tokenizer = tokenizer_for(source("qwen3"))
    expected = hf_tokenizer.apply_chat_template(
        PLAIN[:1], add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    assert loaded.decode(loaded.prompt_ids(PLAIN[:1], None, 100)) == expected


def test_a_custom_renderer_gets_its_arguments(qwen3_base, tmp_path):
    (tmp_path / "mine.py").write_text(CUSTOM)
    renderer = build(qwen3_base, name="custom", import_path=f"{tmp_path}/mine.py:Shouting", enable_thinking=False)
    assert supervised(renderer, PLAIN[:2]) == [["Welcome!<|im_end|>"]]
    renderer.tokenizer.save_pretrained(tmp_path / "saved")
    with pytest.raises(UserError, match="trained with a custom renderer"):
        build(AutoTokenizer.from_pretrained(tmp_path / "saved"))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gemma4", "nemotron_3_nano"])
def test_arguments_are_saved_as_defaults_that_a_caller_can_override(name, tmp_path):
    def prompt(tokenizer, **args):
        return tokenizer.apply_chat_template(PLAIN[:3], add_generation_prompt=True, tokenize=False, **args)

    hf_tokenizer = tokenizer_for(source(name))
    off = prompt(hf_tokenizer, enable_thinking=False)
    on = prompt(hf_tokenizer, enable_thinking=True)
    assert on != off
    renderer_for(name, enable_thinking=False).tokenizer.save_pretrained(tmp_path)
    saved = AutoTokenizer.from_pretrained(tmp_path)
    assert (prompt(saved), prompt(saved, enable_thinking=True)) == (off, on)
    served = build(saved)
    assert served.decode(served.prompt_ids(PLAIN[:3], None, 1000)) == off
    trained_again = build(saved, enable_thinking=True).tokenizer
    assert prompt(trained_again) == on
    assert trained_again.chat_template.count("\n") == source(name).count("\n") + 1


@pytest.mark.parametrize("start", ["", "\n", "  {% if true %}x{% endif %}"])
@pytest.mark.parametrize("value", ["a \"b\" 'c' %} {{ d }}\\n\n四🙂", 1.5, [1, None, {"a": {"b": True}}]])
def test_a_saved_argument_keeps_its_value_and_adds_no_text(start, value):
    template = start + "{{ note | tojson }}" + source("smollm2")
    expected = tokenizer_for(template).apply_chat_template(PLAIN, tokenize=False, note=value)
    saved = build(tokenizer_for(template), args={"note": value}).tokenizer
    assert saved.apply_chat_template(PLAIN, tokenize=False) == expected


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        (PLAIN[:1], {"chat_template_kwargs": {"enable_thinking": False, "tokenize": True}}),
        (PLAIN[:2], {"add_generation_prompt": False}),
        (PLAIN[:2], {"add_generation_prompt": False, "continue_final_message": True}),
    ],
)
def test_a_requests_options_give_the_prompt_of_transformers(messages, options):
    renderer = renderer_for("qwen3")
    usual = renderer.prompt_ids(messages, None, 1000)
    flags = {"add_generation_prompt": True} | options
    args = flags.pop("chat_template_kwargs", {})
    expected = renderer.tokenizer.apply_chat_template(messages, **flags, **args)["input_ids"]
    assert renderer.prompt(messages, None, 1000, options=PromptOptions(**options)) == (expected, ())
    assert renderer.prompt_ids(messages, None, 1000) == usual != expected
