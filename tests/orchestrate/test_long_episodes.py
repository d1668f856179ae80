"""An episode of many turns holds, sends and stores each message and token once, and loses nothing by it."""

import json
import pickle
import re
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from ramet.algorithms.base import turn_sample
from ramet.chat.renderer import Renderer
from ramet.env.jobs import RolloutJob
from ramet.env.policy import Policy
from ramet.orchestrate.chat_clients import ChatModel, TokenChatClient
from ramet.orchestrate.config import SamplingConfig
from ramet.orchestrate.conversation import Conversation
from ramet.records import Completion, Episode, Group
from ramet.rundir.episode_records import episode_record
from ramet.train.micro_batches import Packer
from tests import tiny


@pytest.fixture(scope="module")
def tokenizer():
    return tiny.tokenizer()


class LongEpisode:
    """Connects a worker's `Policy` to a `Conversation`, and counts the bytes that would pass between the processes."""

    def __init__(self, tokenizer):
        self._tokenizer = tokenizer
        self.episode = Episode("episode", 0)
        self.sent_bytes = 0
        client = TokenChatClient("tiny", Renderer(tokenizer), None, SimpleNamespace(sample=self._sample), 10**6)
        self._conversation = Conversation(self.episode, ChatModel(client, SamplingConfig()), {})
        self.policy = Policy(RolloutJob({}, "episode", 0, "", ""), self._ask)

    async def _sample(self, episode_id, sampler, request):
        return Completion([70, tiny.END], [-1.0, -1.0], finish_reason="stop")

    async def _ask(self, call):
        return self._send(await self._conversation.chat(self._send(call)))

    def _send(self, value):
        data = pickle.dumps(value)
        self.sent_bytes += len(data)
        return pickle.loads(data)

    async def chat(self, messages):
        reply = await self.policy.chat(messages)
        expected_ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert type(reply.prompt_ids) is list and reply.prompt_ids == expected_ids
        assert self.episode.turns[-1].messages == messages
        return reply

    async def talk(self, turns):
        messages = [user("Begin.")]
        for number in range(turns):
            reply = await self.policy.chat(messages)
            messages += [reply.message, user(f"Turn {number:03}.")]
        return messages

    def record(self):
        group = Group("group", "train", "source", {}, 0, "", 0, [self.episode])
        return json.loads(json.dumps(episode_record(1, group, self.episode, lambda ids: [""] * len(ids))))


def user(text):
    return {"role": "user", "content": text}


async def test_ten_times_the_turns_send_hold_and_store_ten_times_as_much(tokenizer):
    sizes = []
    for turns in (40, 400):
        rollout = LongEpisode(tokenizer)
        await rollout.talk(turns)
        samples = [turn_sample(turn, ce_weight=1) for turn in rollout.episode.turns]
        sent_to_ranks = Packer("auto", shares_prefixes=True, device_type="cpu", dp_size=2, cp_size=1).for_training(
            samples
        )
        pickled_sizes = [len(pickle.dumps(value)) for value in (rollout.episode.turns, sent_to_ranks, rollout.record())]
        sizes.append(np.array([rollout.sent_bytes, *pickled_sizes]))
    assert (sizes[1] <= 12 * sizes[0]).all()
    for sample, turn in zip(samples, rollout.episode.turns, strict=True):
        assert sample.token_ids.tolist() == turn.request.prompt_ids + turn.completion.token_ids


async def test_a_rollout_may_edit_branch_and_shorten_its_conversation(tokenizer):
    rollout = LongEpisode(tokenizer)
    messages = await rollout.talk(40)
    first = await rollout.chat(messages)
    before = asdict(first)
    await rollout.chat([*messages, first.message, user("A side question.")])
    messages += [first.message, user("The main line.")]
    await rollout.chat(messages)
    await rollout.chat(messages)
    messages[30]["content"] = "Changed in place."
    await rollout.chat(messages)
    await rollout.chat([dict(message) for message in messages] + [first.message, user("Rebuilt.")])
    await rollout.chat(messages[:1] + messages[-4:])
    assert asdict(first) == before
    assert rollout.episode.turns[40].messages[30] == user("Turn 014.")

    manual = (Path(__file__).parents[2] / "docs" / "run-directory.md").read_text()
    names = {}
    exec(re.search(r"def prompts_of.*?return prompts", manual, re.DOTALL)[0], names)
    record = rollout.record()
    assert all("prompt" in turn for turn in record["turns"][:33]) and "prompt" not in record["turns"][40]
    for indices, turn in zip(names["prompts_of"](record), rollout.episode.turns, strict=True):
        assert [record["messages"][index] for index in indices] == turn.messages


async def test_a_long_chain_of_turns_ends_at_a_fork(tokenizer):
    rollout = LongEpisode(tokenizer)
    messages = await rollout.talk(20)
    await rollout.chat(messages)
    await rollout.chat([*messages[:30], user("Another way.")])
    await rollout.chat([*messages, rollout.episode.turns[20].reply.message, user("Back to the first.")])
    assert [turn.depth for turn in rollout.episode.turns] == [*range(21), 0, 0]
