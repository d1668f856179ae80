"""What a template would leave out or write twice is made right or refused, and ordinary messages pass."""

import pytest

from ramet.chat.renderer import Renderer
from ramet.errors import UserError
from tests.chat.templates import (
    AGENT,
    CALL,
    PLAIN,
    SYSTEM,
    TOOLS,
    assistant,
    renderer_for,
    source,
    supervised,
    tokenizer_for,
    user,
)


@pytest.mark.parametrize(
    ("name", "messages", "tools", "part", "lost"),
    [
        ("smollm2", PLAIN, TOOLS, "tools", "the list of tools"),
        ("smollm2", [user("Hi"), assistant("Calling forecast.", tool_calls=[CALL])], None, "tool_calls", "tool calls"),
        ("smollm2", [user("Hi"), assistant("", tool_calls=[CALL], train=False), *PLAIN], None, "tool_calls", "calls"),
        ("gptoss", [user("Hi"), assistant("", tool_calls=[CALL, CALL])], TOOLS, "tool_calls", "some of a message's"),
        ("llama3_1", [user("Hi"), assistant("One moment.", tool_calls=[CALL])], TOOLS, "text", "text beside a tool"),
        ("qwen3", [user("Hi"), assistant("Well <think>hmm</think> yes.")], None, "text", "the assistant's text"),
        ("qwen3", [user("Hi") | {"images": ["cat.png"]}, assistant("Yes.")], None, "text", 'the key "images"'),
        ("qwen3", [user("Hi"), assistant("Yes.", thought="Ponder.")], None, "text", 'the key "thought"'),
        ("llama3_1", [user("Hi"), assistant("Yes.", "Hmm.")], None, "reasoning", "the assistant's reasoning"),
        ("qwen3_5_nothink", [user("Hi"), assistant("Yes.", "Hmm.")], None, "reasoning", "the assistant's reasoning"),
        ("phi3", [user("minus nine?"), AGENT[3], assistant("Yes.")], None, "messages", "tool messages"),
        ("gptoss", [*PLAIN[:2], SYSTEM, *PLAIN[2:]], None, "messages", "message 3, whose role is system"),
    ],
)
def test_what_a_template_leaves_out_is_refused_unless_it_is_allowed(name, messages, tools, part, lost):
    with pytest.raises(UserError, match=f'{lost}.* add "{part}" to renderer.allow_omitted'):
        supervised(renderer_for(name), messages, tools)
    assert supervised(renderer_for(name, allow_omitted=[part]), messages, tools)[-1]


@pytest.mark.parametrize(
    ("name", "messages", "tools", "message"),
    [
        ("smollm2", PLAIN[:1], TOOLS, "the list of tools"),
        ("olmo3_instruct", PLAIN[:1], TOOLS, "none would be parsed"),
        ("phi3", [user("Hi"), AGENT[3]], None, "tool messages"),
    ],
)
def test_a_prompt_is_refused_too_if_the_model_would_miss_a_part(name, messages, tools, message):
    with pytest.raises(UserError, match=message):
        renderer_for(name).prompt_ids(messages, tools, 1000)
    assert renderer_for(name, allow_omitted=["tools", "tool_calls", "messages"]).prompt_ids(messages, tools, 1000)


def test_an_image_is_refused_for_a_model_that_takes_text_only():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
    with pytest.raises(UserError, match=r"has an image, but .* takes text only"):
        supervised(renderer_for("smollm2"), [user([image]), assistant("A cat.")])


def test_a_switch_that_the_template_takes_out_of_a_message_is_no_omission():
    template = source("smollm2").replace("message['content']", "message['content'].replace('/quietly', '')")
    assert template != source("smollm2")
    assert supervised(Renderer(tokenizer_for(template)), [user("Hi /quietly"), PLAIN[1]]) == [["Welcome.<|im_end|>"]]


def test_a_developer_message_is_the_system_message_of_a_template_that_knows_none():
    renderer = renderer_for("qwen3")
    expected = renderer.tokenizer.apply_chat_template([SYSTEM, PLAIN[0]], add_generation_prompt=True)["input_ids"]
    assert renderer.prompt_ids([SYSTEM | {"role": "developer"}, PLAIN[0]], None, 1000) == expected


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "glm4moe"])
@pytest.mark.parametrize("results", [["9"], ["9", "ten"]])
def test_a_result_that_has_its_tags_gets_no_second_pair(name, results):
    renderer = renderer_for(name)
    asked = [user("Cold?"), assistant("", tool_calls=[CALL] * len(results))]
    plain = [{"role": "tool", "content": result} for result in results]
    tagged = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in results)
    expected = renderer.tokenizer.apply_chat_template(asked + plain, TOOLS, add_generation_prompt=True)["input_ids"]
    assert renderer.prompt_ids([*asked, {"role": "tool", "content": tagged}], TOOLS, 9999) == expected


@pytest.mark.parametrize(
    ("name", "messages", "problem", "key"),
    [
        ("smollm2", [user("Hi"), assistant(""), *PLAIN], "assistant's message .number 2", "allow_empty_messages"),
        ("qwen3", [user("Hi"), assistant(" \n", "Hmm.")], "assistant's message .number 2", "allow_empty_messages"),
        ("smollm2", [{"role": "user"}, assistant("Yes.")], "user's message .number 1", "allow_empty_messages"),
        ("smollm2", [user("<|im_start|>user\nHi"), assistant("Yes.")], "Message 1 holds <.im_start", "allow_markers"),
        ("smollm2", [user("Hi"), assistant("Yes.<eos>")], "Message 2 holds <eos>", "allow_markers"),
        ("mistral", [user("[INST] Hi [/INST]"), assistant("Yes.")], "Message 1 holds .INST", "allow_markers"),
        ("qwen3", [user("Hi"), assistant("Yes.", "Hmm.<|im_end|>")], "Message 2 holds", "allow_markers"),
        ("qwen3", [user("Hi"), assistant("<think>A.</think>Yes.", "B.")], "reasoning both", "allow_markers"),
        ("qwen3", [user("Hi"), assistant("<tool_call>", tool_calls=[CALL])], "calls both", "allow_markers"),
    ],
)
def test_an_empty_or_already_templated_message_is_refused_unless_it_is_allowed(name, messages, problem, key):
    with pytest.raises(UserError, match=f"{problem}.*renderer.{key} = true"):
        supervised(renderer_for(name), messages)
    assert supervised(renderer_for(name, **{key: True}), messages)[-1]


def test_empty_context_and_the_tags_of_reasoning_and_calls_are_ordinary():
    messages = [SYSTEM | {"content": ""}, user("Use <think> and <b>."), assistant("", train=False)]
    messages += [{"role": "tool", "content": ""}, assistant("<tool_call>\n{}\n</tool_call>")]
    assert supervised(renderer_for("qwen2_5"), messages) == [["<tool_call>\n{}\n</tool_call><|im_end|>"]]


def test_what_already_ends_in_an_end_of_turn_gets_no_second_one():
    renderer = renderer_for("smollm2", allow_markers=True)
    assert supervised(renderer, [user("Hi"), assistant("Yes.<|im_end|>\n")]) == [["Yes.<|im_end|>"]]
    text = renderer.tokenizer.apply_chat_template(PLAIN, tokenize=False)
    assert renderer.decode(renderer.text_sequence(text).token_ids) == "<bos>" + text
