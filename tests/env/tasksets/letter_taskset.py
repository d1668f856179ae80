"""A verifiers taskset, with a harness that needs no download. It knows nothing of ramet."""

import itertools

import verifiers.v1 as vf
from openai import AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire

__all__ = ["ChatHarness", "LetterTaskset"]


class LetterData(vf.TaskData):
    bonus: float


class LetterTask(vf.Task[LetterData]):
    @vf.reward(weight=2.0)
    async def letters(self, trace: vf.Trace) -> float:
        if self.data.name == "broken":
            raise KeyError("no answer")
        return sum(map(str.isalpha, trace.last_reply)) / 6

    @vf.reward
    async def bonus(self, task: LetterData) -> float:
        return task.bonus

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class LetterConfig(vf.TasksetConfig):
    count: int | None = 8
    broken: int | None = None


class LetterTaskset(vf.Taskset[LetterTask, LetterConfig]):
    @property
    def INFINITE(self):
        return self.config.count is None

    def load(self):
        for number in itertools.islice(itertools.count(), self.config.count):
            name = "broken" if number == self.config.broken else None
            data = LetterData(id=f"word-{number}", name=name, prompt=f"spell {number}", bonus=number / 10)
            yield LetterTask(data, self.config.task)


class ChatConfig(vf.HarnessConfig):
    turns: int = 1


class ChatHarness(vf.Harness[ChatConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        trace.info["runtime"] = runtime.config.type
        prompt = [vf.UserMessage(content=data.prompt)] if isinstance(data.prompt, str) else data.prompt
        messages = [message_to_wire(message) for message in prompt]
        async with AsyncOpenAI(base_url=endpoint, api_key=secret, max_retries=0) as client:
            for _ in range(self.config.turns):
                completion = await client.chat.completions.create(model=ctx.model, messages=messages)
                reply = completion.choices[0].message.content or ""
                messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": "again"}]
        return vf.ProgramResult(0, "", "")
