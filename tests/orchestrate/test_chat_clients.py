"""A call and the sampling settings become the right request to a model that ramet runs."""

import json
from types import SimpleNamespace

import pytest

from ramet.chat.renderer import Renderer
from ramet.errors import UserError
from ramet.orchestrate.chat_clients import ChatModel, TokenChatClient
from ramet.orchestrate.config import SamplingConfig
from ramet.orchestrate.conversation import Conversation
from ramet.records import Completion, Episode
from ramet.web.openai_format import ChatRequest
from ramet.web.serving import ApiError
from tests import tiny

QUESTION = [{"role": "user", "content": "go"}]


@pytest.fixture
def tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ reasoning_effort }}{{ mood }}" + tiny.TEMPLATE
    return tokenizer


def make_client(tokenizer):
    async def sample(episode_id, sampler, request):
        return Completion([70, tiny.END], [-1.0, -1.0], finish_reason="stop")

    return TokenChatClient("tiny", Renderer(tokenizer), None, SimpleNamespace(sample=sample), 256)


def call(messages=QUESTION, **fields):
    """Return the call that the gateway would make of a request with these fields."""
    return ChatRequest.read(json.dumps({"messages": messages} | fields).encode()).to_call("policy", None)


async def test_the_template_gets_the_arguments_of_the_settings_and_of_each_call(tokenizer):
    sampling = SamplingConfig(reasoning_effort="low", extra_body={"chat_template_kwargs": {"mood": "calm"}})
    conversation = Conversation(Episode("episode", 0), ChatModel(make_client(tokenizer), sampling), {})
    first = await conversation.chat(call())
    history = [*QUESTION, first.message, *QUESTION]
    second = await conversation.chat(call(history, reasoning_effort="high", chat_template_kwargs={"mood": "sad"}))
    for reply, messages, effort, mood in [(first, QUESTION, "low", "calm"), (second, history, "high", "sad")]:
        expected = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, reasoning_effort=effort, mood=mood
        )
        assert reply.prompt_ids == expected["input_ids"]


async def test_what_the_model_would_ignore_is_refused():
    client = make_client(tiny.tokenizer())
    with pytest.raises(UserError, match="sampling sets reasoning_effort"):
        client.check(SamplingConfig(reasoning_effort="low"))
    conversation = Conversation(Episode("episode", 0), ChatModel(client, SamplingConfig()), {})
    with pytest.raises(UserError, match="never reads reasoning_effort"):
        await conversation.chat(call(reasoning_effort="low"))
    with pytest.raises(ApiError, match="continue_final_message"):
        call(continue_final_message=True)


@pytest.mark.parametrize(("trained", "configured", "used"), [(False, None, 0), (False, 0.5, 0.5), (True, None, 1)])
async def test_a_calls_temperature_applies_where_none_is_set_and_nothing_is_trained(
    tokenizer, trained, configured, used
):
    episode = Episode("episode", 0)
    policy = ChatModel(make_client(tokenizer), SamplingConfig(temperature=configured))
    await Conversation(episode, policy, {}, trained).chat(call(temperature=0))
    assert episode.turns[0].request.temperature == used
