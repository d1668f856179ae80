"""Replies are parsed, and later prompts keep the sampled ids. Both are checked against real templates' own text."""

import json
from functools import cache

import pytest
from openai.types.chat import ChatCompletionMessage
from transformers import AutoTokenizer

from ramet.chat.config import RendererConfig
from ramet.chat.renderer import Renderer, build_renderer
from ramet.records import Completion, Request, Turn
from ramet.rollouts import Reply
from tests.chat import templates
from tests.chat.templates import BAR, assistant, runs, source, tokenizer_for, user

LIMIT = 100_000
PROPERTIES = {
    name: {"type": kind, "description": "A value."}
    for name, kind in {"city": "string", "code": "string", "days": "integer", "exact": "boolean"}.items()
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Degrees.", "parameters": PARAMETERS}}]
ARGUMENTS = {"city": "Tromsø, north", "code": "7", "days": 7, "exact": True}
CALL = {"type": "function", "id": "call12345", "function": {"name": "forecast", "arguments": ARGUMENTS}}
ASK = [user("Is it cold?")]
DESCRIBED = [{"role": "system", "content": "You may call forecast(city)."}, *ASK]
HERMES = '<tool_call>{"name":"forecast","arguments":{"city":"Oslo"}}</tool_call>'
REASONERS = ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4moe", "glm5", "deepseekv4_1_flash", "gptoss", "gemma4"]
REASONERS += ["mistral_medium_3_5", "lfm2_2_5"]
FAMILIES = [*REASONERS, "qwen2_5", "qwen3_coder", "deepseekv3_v4", "llama3_1", "llama3_2"]


@cache
def renderer_for(name):
    """DeepSeek-V3's template writes calls, and no list of tools."""
    return templates.renderer_for(name, allow_omitted=["tools"] if name == "deepseekv3_v4" else [])


def encode(renderer, text):
    return renderer.tokenizer.encode(text, add_special_tokens=False)


def encode_by_letter(renderer, text):
    """Encode a letter at a time, which is not how the tokenizer splits "the"."""
    return [token for letter in text for token in encode(renderer, letter)]


def make_turn(renderer, messages, sampled, tools=None, earlier=(), stop=None):
    """Return the turn in which the model answers these messages with `sampled`, which is a text or its ids."""
    ids = encode(renderer, sampled) if isinstance(sampled, str) else sampled
    prompt = renderer.prompt_ids(messages, tools, LIMIT, earlier)
    text = renderer.decode(ids[:-1] if ids[-1] in renderer.stop_ids else ids)
    text = text.partition(stop)[0] if stop else text
    message, errors = renderer.parse(prompt, text, tools)
    reply = Reply(text, message, "stop", prompt, ids, [], errors)
    return Turn(messages, tools or [], Request(prompt, 99, stop_ids=renderer.stop_ids), Completion(ids), reply, True)


def ids_of(turn):
    return turn.request.prompt_ids + turn.completion.token_ids


def as_trained(renderer, message):
    """Return the message as supervised training teaches the model to write it."""
    (sequence,) = renderer.training_sequences([*ASK, message], TOOLS, templates.ASSISTANT, {})
    return renderer.decode(next(runs(sequence))[1])


def call_text(name):
    return as_trained(
        renderer_for(name), assistant("", "Ask the sky." if name in REASONERS else None, tool_calls=[CALL])
    )


def result_of(turn):
    (call,) = turn.reply.message["tool_calls"]
    return {"role": "tool", "name": "forecast", "tool_call_id": call["id"], "content": "minus nine"}


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def parsed(name, text, tools=TOOLS):
    reply = make_turn(renderer_for(name), ASK, text, tools).reply
    return reply.message, reply.tool_errors


@pytest.mark.parametrize("name", FAMILIES)
def test_what_the_template_writes_is_parsed_back(name):
    reasoning = "Ask the sky." if name in REASONERS else None
    message, errors = parsed(name, call_text(name))
    assert (calls_of(message), errors) == ([("forecast", ARGUMENTS)], [])
    assert (message["content"], message.get("reasoning_content")) == ("", reasoning)
    answer = assistant("Very cold.", None if name == "gemma4" else reasoning)  # Gemma 4 reasons only before a call.
    assert parsed(name, as_trained(renderer_for(name), answer)) == (answer, [])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_cut_anywhere_is_never_a_different_call(name):
    renderer = renderer_for(name)
    text = call_text(name)
    prompt = renderer.prompt_ids(ASK, TOOLS, LIMIT)
    for cut in range(len(text)):
        message, _ = renderer.parse(prompt, text[:cut], TOOLS)
        assert calls_of(message) in ([], [("forecast", ARGUMENTS)])
        assert ("Tromsø" in text[:cut]) == ("Tromsø" in str(message))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"name": "forecast", "arguments": {', "not valid JSON"),
        ('{"arguments": {}}', '"name"'),
        ('{"name": "forecast", "arguments": [1]}', "must be a JSON object"),
        ('{"name": "forecast", "city": "Oslo"}', '"city" must go inside'),
        ('{"name": "forecast", "arguments": {"days": NaN}}', "not finite"),
        ('{"name": "forecast", "arguments": {"city": "\\ud800"}}', "no character"),
        pytest.param("[" * 5000, "could not be read", id="deep"),
    ],
)
def test_a_malformed_call_stays_in_the_content_beside_a_good_one(body, cause):
    message, (error,) = parsed("qwen2_5", f"Look: <tool_call>{body}</tool_call>{HERMES} Done.")
    assert message["content"] == f"Look: <tool_call>{body}</tool_call> Done." and cause in error
    assert calls_of(message) == [("forecast", {"city": "Oslo"})]


def test_edges_of_parsing():
    assert parsed("qwen3", " Plain.\n") == (assistant(" Plain.\n"), [])
    assert parsed("qwen3_5_think", "Still think") == (assistant("", "Still think"), [])
    assert parsed("smollm2", "<think>a</think>b", None) == (assistant("<think>a</think>b"), [])
    assert parsed("llama3_1", '{"name": "Ada"}', None) == (assistant('{"name": "Ada"}'), [])
    quoting = parsed("qwen2_5", HERMES.replace("Oslo", "</tool_call>"))[0]
    assert calls_of(quoting) == [("forecast", {"city": "</tool_call>"})]
    twice = parsed("qwen2_5", HERMES * 2)[0]
    assert len({call["id"] for call in twice["tool_calls"]}) == 2 and twice == parsed("qwen2_5", HERMES * 2)[0]


def test_a_named_parser_reads_plain_text_tags_and_is_saved(tmp_path):
    renderer = build_renderer(RendererConfig(tool_parser="hermes"), tokenizer_for(source("smollm2")), frozenset())
    renderer.tokenizer.save_pretrained(tmp_path)
    loaded = Renderer(AutoTokenizer.from_pretrained(tmp_path))
    turn = make_turn(loaded, DESCRIBED, HERMES + "<|im_end|>", TOOLS)
    assert calls_of(turn.reply.message) == [("forecast", {"city": "Oslo"})]
    prompt = loaded.prompt_ids([*DESCRIBED, turn.reply.message, result_of(turn)], TOOLS, LIMIT, [turn])
    assert prompt == ids_of(turn) + encode(loaded, "\n<|im_start|>tool\nminus nine<|im_end|>\n<|im_start|>assistant\n")


def test_an_unknown_format_is_read_with_the_tokenizers_response_template():
    tokenizer = tokenizer_for(source("smollm2"))
    calls = {"open": "<do>", "close": "</do>", "content": "json", "repeats": True}
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": {"tool_calls": calls, "content": {}}}
    renderer = Renderer(tokenizer)
    reply = make_turn(renderer, DESCRIBED, 'Now.<do>{"name": "forecast", "arguments": {"days": 1}}</do>', TOOLS).reply
    assert (reply.message["content"], calls_of(reply.message)) == ("Now.", [("forecast", {"days": 1})])
    reply = make_turn(renderer, DESCRIBED, "<do>{</do>", TOOLS).reply
    assert reply.message == assistant("<do>{</do>") and len(reply.tool_errors) == 1


def through_openai(reply):
    return ChatCompletionMessage.model_validate(reply.message | {"content": reply.message["content"] or None}).to_dict(
        exclude_unset=False
    )


@pytest.mark.parametrize("returned", [lambda reply: reply.message, lambda reply: assistant(reply.text), through_openai])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_tool_loop_keeps_the_sampled_ids(name, returned):
    renderer = renderer_for(name)
    text = call_text(name)
    # The same call, with a split and with spaces that are not the template's.
    respaced = text.replace('": ', '":  ').replace("days:", "days: ").replace(", days", ",  days")
    for tag in ("<parameter=days", "<arg_key>days", f'<{BAR}DSML{BAR} parameter name="days'):
        respaced = respaced.replace(tag, f" {tag}")
    assert respaced != text
    for sampled in (text, respaced):
        before, _, after = sampled.partition("north")
        ids = encode(renderer, before) + encode_by_letter(renderer, "north") + encode(renderer, after)
        messages = ASK
        reference = ASK
        turns = []
        for _ in range(2):
            turn = make_turn(renderer, messages, ids, TOOLS, turns)
            turns.append(turn)
            messages = [*messages, returned(turn.reply), result_of(turn)]
            reference = [*reference, turn.reply.message, result_of(turn)]
        last = make_turn(renderer, messages, ids, TOOLS, turns)
        prompt = last.request.prompt_ids
        expected = renderer.decode(renderer.prompt_ids(reference, TOOLS, LIMIT))
        assert all(prompt[: len(ids_of(turn))] == ids_of(turn) for turn in turns)
        assert renderer.decode(prompt) == expected.replace(text, sampled)
        positions = renderer.latest_content_positions(last, "tool")
        assert renderer.decode([prompt[index] for index in positions]) == "minus nine" and positions[0] >= len(
            ids_of(turn)
        )


@pytest.mark.parametrize(
    ("name", "sampled", "stop", "rest"),
    [
        ("smollm2", "the en", None, "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"),
        ("smollm2", "the end. A", ".", "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"),
        ("smollm2", "the end<eos>", None, "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n<|im_start|>assistant\n"),
        (
            "gemma3",
            " the end \n<end_of_turn>",
            None,
            "\n<start_of_turn>user\nMore.<end_of_turn>\n<start_of_turn>model\n",
        ),
        ("glm4moe", "the end <|user|>", None, "\nMore.<|assistant|>"),
        ("glm4moe", "the en", None, "<|user|>\nMore.<|assistant|>"),
    ],
)
def test_a_turn_is_ended_once(name, sampled, stop, rest):
    renderer = renderer_for(name)
    before, _, after = sampled.partition("the")
    ids = encode(renderer, before) + encode_by_letter(renderer, "the") + encode(renderer, after)
    turn = make_turn(renderer, ASK, ids, stop=stop)
    prompt = renderer.prompt_ids([*ASK, turn.reply.message, user("More.")], None, LIMIT, [turn])
    assert prompt == ids_of(turn) + encode(renderer, rest)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gptoss", "nemotron_3_nano"])
def test_stripped_reasoning_is_a_branch(name):
    renderer = renderer_for(name)
    turn = make_turn(renderer, ASK, as_trained(renderer, assistant("Very cold.", "Below zero.")), TOOLS)
    expected = renderer.prompt_ids([*ASK, assistant("Very cold.", "Below zero."), user("More.")], TOOLS, LIMIT)
    assert "Below zero." not in renderer.decode(expected)
    for returned in (turn.reply.message, assistant(turn.reply.text)):
        assert renderer.prompt_ids([*ASK, returned, user("More.")], TOOLS, LIMIT, [turn]) == expected


def test_an_edit_keeps_the_longest_turn_that_is_still_a_prefix():
    renderer = renderer_for("qwen2_5")
    ids = encode_by_letter(renderer, "the end") + encode(renderer, "<|im_end|>")
    first = make_turn(renderer, ASK, ids)
    second = make_turn(renderer, [*ASK, first.reply.message, user("More.")], ids, earlier=[first])
    overflowed = Turn(ASK, [], Request([], 0), Completion(), Reply("", assistant(""), "context", [], [], []), False)
    earlier = [second, overflowed, first]
    for reply, kept in (("the end", second), ("the start", first)):
        messages = [*second.messages, assistant(reply), user("Again.")]
        prompt = renderer.prompt_ids(messages, None, LIMIT, earlier)
        assert prompt[: len(ids_of(kept))] == ids_of(kept)
        assert renderer.decode(prompt) == renderer.decode(renderer.prompt_ids(messages, None, LIMIT))
    assert renderer.prompt_ids(messages, TOOLS, LIMIT, earlier) == renderer.prompt_ids(messages, TOOLS, LIMIT)


def test_a_huge_result_is_neither_rendered_nor_tokenised():
    renderer = Renderer(
        tokenizer_for("{{ raise_exception('Seen.') if messages[-1].content | length > 999 }}" + source("smollm2"))
    )
    turn = make_turn(renderer, ASK, "Yes.<|im_end|>")
    assert renderer.prompt_ids([*ASK, turn.reply.message, user("x" * 10**6)], None, 100, [turn]) is None


def test_the_latest_content_positions_are_those_of_one_role_since_the_last_reply():
    renderer = renderer_for("qwen2_5")
    results = [{"role": "tool", "content": content} for content in ("one", "", "two")]
    turn = make_turn(renderer, [*ASK, assistant("Wait."), *results, user("Well?")], "Yes.")
    for role, text in (("tool", "onetwo"), ("user", "Well?"), ("system", "")):
        positions = renderer.latest_content_positions(turn, role)
        assert renderer.decode([turn.request.prompt_ids[index] for index in positions]) == text
