"""A long conversation's prompts are found from its two ends, and are those that the whole of it gives."""

import pytest

from ramet.chat.config import RendererConfig
from ramet.chat.renderer import build_renderer
from ramet.chat.template import parse_template
from ramet.chat.template_locality import find_margin
from ramet.errors import UserError
from ramet.records import Completion, Request, Turn
from tests.chat.templates import ORIGINALS, source, tokenizer_for

LIMIT = 10**6
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": {"properties": {}}}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


def margin(template):
    return find_margin(parse_template(template))


def has_margin(name):
    return margin(source(name)) is not None


def run_episode(template, tools, turns=14):
    """Check that each prompt of an episode is the one that the whole conversation gives.

    Return the most messages that a render of the last prompt read, and how many messages that prompt has.
    """
    tokenizer = tokenizer_for(template)
    renderer = build_renderer(RendererConfig(allow_omitted=["tools", "tool_calls"]), tokenizer, frozenset())
    render = tokenizer.apply_chat_template
    lengths = []
    tokenizer.apply_chat_template = lambda part, **options: lengths.append(len(part)) or render(part, **options)
    messages = [{"role": "user", "content": "Begin."}]
    earlier = []
    for number in range(turns):
        lengths.clear()
        prompt, _ = renderer.prompt(messages, tools, LIMIT, earlier)
        longest_render = max(lengths, default=0)
        assert prompt == renderer.prompt_ids(messages, tools, LIMIT, earlier)
        # The reply is sampled a letter at a time, which is not how the tokenizer splits "the".
        sampled = [token for letter in f"the {number}" for token in tokenizer.encode(letter, add_special_tokens=False)]
        if number % 4:  # Every fourth reply is cut off before its end of turn.
            sampled.append(tokenizer.convert_tokens_to_ids(renderer._traits.turn_end))
        request = Request(prompt, 99, stop_ids=renderer.stop_ids)
        reply = renderer.reply(request, Completion(sampled), tools)
        earlier.append(Turn(messages, tools or [], request, Completion(sampled), reply, True, depth=number))
        messages = [*messages, reply.message, {"role": "user", "content": f"Go on from {number}."}]
        if tools and number % 3 == 1:
            results = [{"role": "tool", "tool_call_id": CALL["id"], "content": str(n)} for n in range(1 + number % 2)]
            messages += [{"role": "assistant", "content": "", "tool_calls": [CALL]}, *results]
    return longest_render, len(earlier[-1].messages)


@pytest.mark.parametrize("name", [name for name in ORIGINALS if has_margin(name)])
def test_the_ends_give_the_prompt_of_the_whole(name):
    run_episode(source(name), None)
    try:
        run_episode(source(name), TOOLS)
    except UserError:
        assert "<tool_call>" not in source(name), "only a template without tools may refuse them"


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "llama3_1", "gemma3"])
def test_a_turn_does_not_render_the_middle(name):
    rendered, in_all = run_episode(source(name), None, turns=30)
    assert rendered < 30 < in_all


@pytest.mark.parametrize(
    "rule",
    [
        "{{ loop.index }}",
        "{% if loop.index0 % 5 == 0 %}!{% endif %}",
        "{% if loop.index0 == 21 %}!{% endif %}",
        "{% if loop.revindex > 9 %}old{% endif %}",
        "{% if messages | length > 20 %}long{% endif %}",
        "{{ messages[-1].content }}",
        "{{ messages[loop.index0 - 7] is defined }}",
        "{% set state.count = state.count + 1 %}{{ state.count }}",
        "{{ loop.cycle('a', 'b', 'c') }}",
        "{% for other in messages %}.{% endfor %}",
        "{% set all = messages %}{{ all | length }}",
        "{% for _ in range(loop.index) %}.{% endfor %}",
    ],
)
def test_a_template_that_looks_far_is_rendered_whole(rule):
    template = (
        "{% set state = namespace(count=0) %}{% for m in messages %}<|start|>{{ m.role }}"
        + rule
        + "\n{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    assert margin(template.replace(rule, "")) == 2
    assert margin(template) is None
