"""Tool calls and reasoning. The server runs in this process, so that a test can script what the model writes."""

import asyncio

import openai
import pytest

from ramet.launch import serve
from ramet.launch.loader import load_dict
from ramet.launch.stopping import Stop
from ramet.web.addresses import listen, url_of
from tests import tiny
from tests.chat import templates
from tests.launch.test_agents import CALL, THOUGHT, force_draws, letter_by_letter

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture
async def client(tmp_path, monkeypatch):
    tokenizer = templates.tokenizer_for(templates.source("qwen3"), eos="<|im_end|>")
    tiny.save(tmp_path, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(tmp_path)
    force_draws(monkeypatch, lambda request: letter_by_letter(tokenizer, f"{THOUGHT}One moment.\n{CALL}"))
    monkeypatch.delenv("RAMET_API_KEY", raising=False)
    config = load_dict(serve.ServeConfig, {"model": {"name": str(tmp_path)}})
    with listen("127.0.0.1") as listener:
        serving = asyncio.create_task(serve._serve(config, listener, Stop()))
        async with openai.AsyncOpenAI(base_url=f"{url_of(listener)}/v1", api_key="none", max_retries=0) as client:
            yield client
        serving.cancel()
        await asyncio.wait([serving])


async def test_a_call_is_parsed_whole_and_streamed(client, tmp_path):
    asked = {"model": str(tmp_path), "messages": [{"role": "user", "content": "2 + 3?"}], "tools": [TOOL]}
    whole = await client.chat.completions.create(**asked)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    async for chunk in await client.chat.completions.create(stream=True, **asked):
        state.handle_chunk(chunk)
    for (choice,) in (whole.choices, state.current_completion_snapshot.choices):
        message, (call,) = choice.message, choice.message.tool_calls
        assert (message.reasoning_content.strip(), message.content.strip()) == ("Use the tool.", "One moment.")
        assert (call.function.name, call.function.arguments.replace(" ", "")) == ("add", '{"a":2,"b":3}')
        assert choice.finish_reason == "tool_calls"


async def test_a_server_without_a_key_takes_no_request_from_a_web_page(client):
    with pytest.raises(openai.PermissionDeniedError):
        await client.models.list(extra_headers={"Origin": "https://example.com"})
