"""How the renderer turns conversations and plain text into training sequences, token by token."""

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ramet.chat.config import RendererConfig
from ramet.chat.renderer import Renderer
from ramet.chat.tokenization import Encoder
from ramet.errors import UserError
from tests.chat.templates import (
    AGENT,
    ASSISTANT,
    CALL,
    PLAIN,
    SYSTEM,
    TOOLS,
    assistant,
    renderer_for,
    runs,
    source,
    supervised,
    tokenizer_for,
    user,
)
from tests.tiny import REAL_MODEL


@pytest.fixture(scope="module")
def smollm2():
    config = RendererConfig(allow_markers=True, allow_empty_messages=True)
    return Renderer(AutoTokenizer.from_pretrained(REAL_MODEL), config=config)


def test_smollm2_has_the_ids_of_transformers_up_to_the_last_end_of_turn(smollm2):
    messages = [user("2 + 2?"), assistant("It is 4: 四 🙂"), user("Sure?"), assistant("Say <|im_end|> twice.")]
    (sequence,) = smollm2.training_sequences(messages, None, ASSISTANT, {})
    assert sequence.token_ids == smollm2.tokenizer.apply_chat_template(messages)["input_ids"][:-1]
    assert supervised(smollm2, messages) == [["It is 4: 四 🙂<|im_end|>", "Say <|im_end|> twice.<|im_end|>"]]


@pytest.mark.parametrize("answer", ["\nHello", "\n\n", "  indented", "", "Hello "])
def test_a_reply_never_merges_into_its_prompt(smollm2, answer):
    (sequence,) = smollm2.training_sequences([user("Hi"), assistant(answer)], None, ASSISTANT, {})
    ((prefix, ids),) = runs(sequence)
    assert prefix == smollm2.tokenizer.apply_chat_template([user("Hi")], add_generation_prompt=True)["input_ids"]
    assert ids == smollm2.tokenizer.encode(answer + "<|im_end|>")


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("answer", ["ab a", " ab", "b"])
def test_a_sentencepiece_tokenizer_adds_no_space_before_a_reply(scheme, answer):
    space = "\N{LOWER ONE EIGHTH BLOCK}"
    merges = [(space, "a"), ("a", "b"), (":", "b")]
    tokens = [space, *"ab:0\n", *map("".join, merges)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme=scheme), decoders.Metaspace()
    template = (
        "{% for m in messages %}{{ 'a:' if m.role == 'user' else 'b:' }}{{ m.content }}</s>{% endfor %}"
        "{{ 'b:' if add_generation_prompt }}"
    )
    renderer = Renderer(PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template))
    (sequence,) = renderer.training_sequences([user("a"), assistant(answer)], None, ASSISTANT, {})
    ((prefix, ids),) = runs(sequence)
    assert prefix == renderer.tokenizer.encode("a:a</s>b:")
    assert "".join(renderer.tokenizer.convert_ids_to_tokens(ids)) == answer.replace(" ", space) + "</s>"


def test_a_template_with_no_token_between_turns_ends_them_with_eos():
    template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{% if not loop.last %}; {% endif %}{% endfor %}"
        "{{ '; assistant: ' if add_generation_prompt }}"
    )
    assert supervised(Renderer(tokenizer_for(template)), PLAIN) == [["Welcome.<eos>"], ["Goodbye.<eos>"]]


def test_a_template_that_demands_a_system_message():
    demand = "{% if messages[0].role != 'system' %}{{ raise_exception('System first.') }}{% endif %}"
    renderer = Renderer(tokenizer_for(demand + source("smollm2")))
    assert supervised(renderer, [SYSTEM, *PLAIN]) == [["Welcome.<|im_end|>", "Goodbye.<|im_end|>"]]


def test_the_contents_of_other_roles_are_each_trained_once():
    renderer = renderer_for("qwen3")
    messages = [*AGENT, user("user")]
    contents = supervised(renderer, messages, TOOLS, frozenset({"system", "user", "tool"}))
    assert contents == [["Speak plainly.", "Is it cold?", "minus nine", "Need a coat?", "user"]]
    mixed = supervised(renderer, messages, TOOLS, frozenset({"user", "assistant"}))
    shown = [[text if "<|im_end|>" not in text else "reply" for text in sequence] for sequence in mixed]
    assert shown == [["Is it cold?", "reply", "reply"], ["Need a coat?", "reply"], ["user"]]


def test_messages_with_no_prompt_or_no_reply_train_nothing():
    renderer = renderer_for("smollm2")
    assert supervised(renderer, [user("Hi")]) == [[]]
    assert supervised(renderer, [assistant("Ask me."), *PLAIN[:3]]) == [["Welcome.<|im_end|>"]]
    for messages in ([assistant("Ask me.", train=True), *PLAIN], [assistant("Ask me.")]):
        with pytest.raises(UserError, match="opens the conversation is meant to be trained"):
            supervised(renderer, messages)


def test_a_greeting_is_context_where_the_template_has_no_prompt_for_it():
    renderer = renderer_for("qwen3_5_nothink")
    messages = [SYSTEM, assistant("Ask me."), *PLAIN[:2]]
    assert supervised(renderer, messages) == [["Welcome.<|im_end|>"]]
    (sequence,) = renderer.training_sequences(messages, None, ASSISTANT, {})
    hf_text = renderer.tokenizer.apply_chat_template(messages, tokenize=False)
    assert renderer.decode(sequence.token_ids) + "\n" == hf_text


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "deepseekv3_v4", "gptoss"])
def test_equivalent_messages_give_the_same_ids(name):
    renderer = renderer_for(name, allow_omitted=["tools"] if name == "deepseekv3_v4" else [])

    def sequences(question, **fields):
        return renderer.training_sequences([user(question), {"role": "assistant", **fields}], TOOLS, ASSISTANT, {})

    expected = sequences("Cold?", content="", tool_calls=[CALL])
    as_text = CALL | {"function": {"name": "forecast", "arguments": '{"city":"Oslo"}'}}
    parts = [{"type": "text", "text": "Co"}, {"type": "text", "text": "ld?"}]
    assert sequences(parts, content=None, tool_calls=[as_text], reasoning_content="") == expected
    assert sequences("Cold?", tool_calls=[CALL["function"]]) == expected
    assert sequences("Cold?", content="No.", tool_calls=[]) == sequences("Cold?", content="No.")


def test_a_history_that_is_rewritten_at_every_turn_is_tokenised_about_once(monkeypatch):
    renderer = renderer_for("qwen3")
    messages = [m for n in range(30) for m in (user(f"Ask {n}. " * 20), assistant(f"Say {n}. " * 20, f"Think {n}."))]
    encoded = []
    encode = Encoder._encode_alone

    def counting(self, text):
        encoded.append(text)
        return encode(self, text)

    monkeypatch.setattr(Encoder, "_encode_alone", counting)
    sequences = renderer.training_sequences(messages, None, ASSISTANT, {})
    assert len(sequences) == 30
    length = len(renderer.decode(sequences[-1].token_ids))
    assert length < sum(map(len, encoded)) < 3 * length
    assert sequences[-1].token_ids == renderer.tokenizer.apply_chat_template(messages)["input_ids"][:-1]


@pytest.mark.parametrize("text", ["the end", "<bos>the end", "the end<eos>"])
def test_plain_text_needs_no_template_and_has_one_bos_and_one_eos(text):
    renderer = Renderer(tokenizer_for(None))
    sequence = renderer.text_sequence(text)
    assert renderer.decode(sequence.token_ids) == "<bos>the end<eos>"
    assert sequence.trained == [True] * len(sequence.token_ids)


def test_plain_text_gets_no_bos_from_a_tokenizer_that_adds_none(smollm2):
    assert smollm2.decode(smollm2.text_sequence("Hello").token_ids) == "Hello<|im_end|>"


def test_messages_need_a_template():
    renderer = Renderer(tokenizer_for(None))
    for use in (
        renderer.require_template,
        lambda: supervised(renderer, PLAIN),
        lambda: renderer.prompt_ids(PLAIN, [], 9),
    ):
        with pytest.raises(UserError, match=r"Set renderer\.chat_template"):
            use()


@pytest.mark.parametrize("messages", ["Hi", ["Hi"], [user("Hi"), assistant("", tool_calls=["forecast"])]])
def test_malformed_messages_are_refused(messages):
    with pytest.raises(UserError, match="lists of dicts"):
        renderer_for("qwen3").prompt_ids(messages, None, 100)
