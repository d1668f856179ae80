"""What must hold under each template that trl holds, checked against the tokenizer's own rendering."""

import json
from typing import get_args

import pytest

from ramet.chat.config import Omission, RendererConfig
from ramet.chat.renderer import build_renderer
from ramet.errors import UserError
from tests.chat.templates import AGENT, ASSISTANT, ORIGINALS, PLAIN, REASONED, TOOLS, runs, source, tokenizer_for


def hf_prompts(tokenizer, messages, tools):
    """Yield transformers' prompt from each way of writing the messages that the template accepts."""

    def with_text_arguments(message):
        calls = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message.get("tool_calls", [])
        ]
        return message | ({"tool_calls": calls} if calls else {})

    in_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for form in (messages, list(map(with_text_arguments, messages)), in_parts):
        try:
            yield tokenizer.apply_chat_template(form, tools=tools, add_generation_prompt=True, tokenize=False)
        except Exception:
            continue


def check(renderer, allowed, messages, tools):
    """Check a conversation's training sequences.

    `allowed` is the renderer's own `allow_omitted` list. A part is added to it only once a refusal has named that part.
    """
    allowed.clear()
    sequences = None
    while sequences is None:
        try:
            sequences = renderer.training_sequences(messages, tools, ASSISTANT, {})
        except UserError as error:
            named = [part for part in get_args(Omission) if f'add "{part}" to' in str(error) and part not in allowed]
            if not named:
                raise
            allowed += named
    turns = [turn for sequence in sequences for turn in runs(sequence)]
    places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(turns) == len(places)
    for index, (prefix, ids) in zip(places, turns, strict=True):
        message, text = messages[index], renderer.decode(ids)
        assert renderer.decode(prefix) in hf_prompts(renderer.tokenizer, messages[:index], tools)
        assert [token in renderer.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        assert message["content"] in text
        others = [
            other.get(key) for other in messages if other is not message for key in ("content", "reasoning_content")
        ]
        assert not [other for other in others if other and other in text]
        assert text.count(message.get("reasoning_content", message["content"])) == 1 or "reasoning" in allowed
        assert "tool_calls" not in message or "Oslo" in text or "tool_calls" in allowed
        assert not tools or "forecast" in renderer.decode(turns[0][0]) or "tools" in allowed
    for sequence in sequences:
        assert sequence.trained[-1]
        assert renderer.tokenizer.bos_token_id not in sequence.token_ids[1:]


@pytest.mark.parametrize("name", ORIGINALS)
def test_each_turn_is_trained_once_under_its_prompt_and_nothing_is_lost_silently(name):
    config = RendererConfig()
    renderer = build_renderer(config, tokenizer_for(source(name)), frozenset())
    check(renderer, config.allow_omitted, PLAIN, None)
    assert not config.allow_omitted
    check(renderer, config.allow_omitted, REASONED, None)
    if any(hf_prompts(renderer.tokenizer, AGENT[:-1], TOOLS)):
        check(renderer, config.allow_omitted, AGENT, TOOLS)
    else:
        with pytest.raises(UserError, match="cannot render"):
            check(renderer, config.allow_omitted, AGENT, TOOLS)
