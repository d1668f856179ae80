"""A server with a real template and no key. It runs in this process, so a test can script what the model writes."""

import asyncio

import httpx
import openai
import pytest
from transformers import AutoTokenizer

from ramet.cli import serve
from ramet.config.loader import load_dict
from ramet.system.signals import Stop
from ramet.web.addresses import listen, url_of
from tests import tiny
from tests.chat import templates
from tests.env.test_agents import CALL, THOUGHT, force_replies, letter_by_letter
from tests.sample.server.test_routes import ADMIN

TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture
async def client(tmp_path, monkeypatch):
    tokenizer = templates.tokenizer_for(templates.source("qwen3"), eos="<|im_end|>")
    tiny.save(tmp_path, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    tokenizer.save_pretrained(tmp_path)
    force_replies(monkeypatch, lambda request: letter_by_letter(tokenizer, f"{THOUGHT}One moment.\n{CALL}"))
    monkeypatch.delenv("RAMET_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path.parent)
    config = load_dict(serve.ServeConfig, {"model": {"name": tmp_path.name}})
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
        message = choice.message
        (call,) = choice.message.tool_calls
        assert (message.reasoning_content.strip(), message.content.strip()) == ("Use the tool.", "One moment.")
        assert (call.function.name, call.function.arguments.replace(" ", "")) == ("add", '{"a":2,"b":3}')
        assert choice.finish_reason == "tool_calls"


async def test_a_server_without_a_key_takes_no_request_from_a_web_page(client):
    with pytest.raises(openai.PermissionDeniedError):
        await client.models.list(extra_headers={"Origin": "https://example.com"})


async def test_a_server_without_a_key_takes_no_updates(client):
    async with httpx.AsyncClient(base_url=str(client.base_url).removesuffix("v1/"), trust_env=False) as http:
        for path in [*ADMIN, "/v1/unload_lora_adapter"]:
            response = await http.post(path, json={})
            assert response.status_code == 403
            assert "RAMET_API_KEY" in response.text


async def test_the_model_is_served_as_typed_and_the_template_gets_the_requests_fields(client, tmp_path):
    assert [model.id async for model in client.models.list()] == [tmp_path.name]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    question = [{"role": "user", "content": "go"}]
    begun = [*question, {"role": "assistant", "content": "The sum is"}]
    go_on = {"continue_final_message": True, "add_generation_prompt": False}
    for messages, fields, arguments in [
        (question, {"chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
        (question, {"add_generation_prompt": False}, {"add_generation_prompt": False}),
        (begun, go_on, go_on),
        (begun, {"continue_final_message": True}, go_on),
        (question, {}, {}),
    ]:
        answer = await client.chat.completions.create(
            model=tmp_path.name, messages=messages, max_tokens=1, extra_body=fields
        )
        expected = tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True} | arguments)
        assert answer.usage.prompt_tokens == len(expected["input_ids"]), fields
    for fields in [
        {"reasoning_effort": "low"},
        {"documents": [{"text": "a"}]},
        {"chat_template": "{{ 1 }}"},
        {"truncate_prompt_tokens": 2},
        {"guided_choice": ["a"]},
        {"chat_template_kwargs": {"continue_final_message": True}},
        {"continue_final_message": True, "add_generation_prompt": True},
    ]:
        with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
            await client.chat.completions.create(model=tmp_path.name, messages=begun, extra_body=fields)
