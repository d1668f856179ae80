"""A row that is far over the limit gives the tokens that the whole row would, and most of it is never tokenised."""

import random

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ramet.chat import tokenization
from ramet.chat.config import RendererConfig
from ramet.chat.renderer import build_renderer
from ramet.chat.template import JinjaTemplate
from ramet.chat.tokenization import Encoder
from ramet.data.config import DataConfig
from ramet.data.sft_dataset import SFTExample
from ramet.errors import UserError
from ramet.orchestrate.sft_loader import ModelLimits, SFTLoader
from tests import tiny
from tests.chat.templates import assistant, renderer_for, user

SEQ_LEN = 150


def words(count, seed=0):
    choices = ["the", "other", "é", "漢字", "1234", "\n\n", "it's", "  ", "theme."]
    return " ".join(random.Random(seed).choices(choices, k=count)) + "."


def dialogue(turns, reasoning=None):
    return [message for turn in range(turns) for message in (user(f"Q{turn}?"), assistant(f"A{turn}.", reasoning))]


ROWS = {
    "text": lambda size: words(size),
    "one word": lambda size: "the" * size,
    "white space": lambda size: "a\n" + " " * 4 * size + "\nb",
    "reply": lambda size: [user("Hi"), assistant(words(size))],
    "prompt": lambda size: [user(words(size)), assistant("Yes.")],
    "later prompt": lambda size: [*dialogue(1), user(words(size)), assistant("Yes.")],
    "untrained end": lambda size: [*dialogue(1), user(words(size)), assistant("Yes.", train=False)],
    "trained prompt": lambda size: [user(words(size)) | {"train": True}, assistant("Yes.", train=False)],
    "many turns": lambda size: dialogue(size // 18),
    # The first sequence is far over the limit. The next is short again, as the template drops that reasoning.
    "reasoning": lambda size: [user("Hi"), assistant("A.", words(size)), *dialogue(size // 50, "Hm.")],
}


@pytest.fixture(autouse=True)
def small_texts_are_long(monkeypatch):
    monkeypatch.setattr(tokenization, "SHORT_TEXT", 300)
    monkeypatch.setattr(tokenization, "SPARE_TOKENS", 32)
    monkeypatch.setattr("ramet.chat.training._MANY_MESSAGES", 100)


def loader(renderer, seq_len=None, context=None):
    return SFTLoader(DataConfig(name="rows", seq_len=seq_len), None, renderer, ModelLimits(context))


def example(row):
    return SFTExample("row", text=row) if isinstance(row, str) else SFTExample("row", messages=row)


def assert_cut_as_if_whole(renderer, row):
    whole, _ = loader(renderer).samples(example(row))
    expected = [
        (one.token_ids[:SEQ_LEN].tolist(), [at for at in one.targets["index"] if at < SEQ_LEN]) for one in whole
    ]
    expected = [(tokens, places) for tokens, places in expected if places]
    samples, cut = loader(renderer, SEQ_LEN).samples(example(row))
    assert [(sample.token_ids.tolist(), sample.targets["index"].tolist()) for sample in samples] == expected
    assert cut == (bool(expected) and any(sample.targets["index"][-1] >= SEQ_LEN for sample in whole))


@pytest.fixture(scope="module")
def qwen():
    return renderer_for("qwen3")


@pytest.mark.parametrize("kind", ROWS)
def test_a_long_row_is_cut_as_if_it_were_tokenised_whole(qwen, kind):
    assert_cut_as_if_whole(qwen, ROWS[kind](1500))


def test_a_long_row_is_cut_the_same_with_a_real_tokenizer_and_with_one_that_adds_a_leading_space():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.train_from_iterator([words(300), tiny.TEMPLATE], trainers.BpeTrainer(vocab_size=90, show_progress=False))
    core.add_special_tokens(["<|start|>", "<|end|>"])
    padding = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=tiny.TEMPLATE)
    for tokenizer in (AutoTokenizer.from_pretrained(tiny.REAL_MODEL), padding):
        renderer = build_renderer(RendererConfig(allow_omitted=["reasoning"]), tokenizer, frozenset())
        for make in ROWS.values():
            assert_cut_as_if_whole(renderer, make(1500))


@pytest.mark.parametrize("seq_len", [SEQ_LEN, None], ids=["cut", "refused"])
@pytest.mark.parametrize("kind", sorted(ROWS.keys() - {"untrained end"}))
def test_the_work_does_not_grow_with_the_row(qwen, monkeypatch, kind, seq_len):
    tokenised = []
    renders = []

    def spy(owner, name, log):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, **more: log.append(args[1]) or original(*args, **more))

    spy(Encoder, "_encode_alone", tokenised)
    spy(type(qwen.tokenizer), "encode", tokenised)
    spy(JinjaTemplate, "render", renders)
    rows = loader(qwen, seq_len, context=SEQ_LEN)
    if seq_len:
        rows.samples(example(ROWS[kind](20_000)))
    else:
        with pytest.raises(UserError, match=f"has over {SEQ_LEN} tokens.*set data.seq_len = {SEQ_LEN}"):
            rows.samples(example(ROWS[kind](20_000)))
    assert sum(map(len, tokenised)) < 5000
    assert len(renders) < 60


@pytest.mark.parametrize(
    "text",
    ["a\n" + " " * 3000 + "\nb", "a\n" + " " * 3000 + "b", *("1" * size for size in (3000, 3001, 3002))],
    ids=["line break", "no line break", "0", "1", "2"],
)
def test_the_far_end_of_a_run_still_decides_how_it_splits(text):
    core = Tokenizer(
        models.BPE({"a": 0, "b": 1, "\n": 2, " ": 3, "1": 4, "\n ": 5, "11": 6}, [("\n", " "), ("1", "1")])
    )
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)|\s*[\r\n]+|\s+"), "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    stand_in = tokenization.tokenizable_prefix(tokenizer, text, 20).text
    assert len(stand_in) < 400
    assert tokenizer.encode(stand_in)[:20] == tokenizer.encode(text)[:20]


def test_a_unigram_word_is_not_cut():
    core = Tokenizer(models.Unigram([("a", -3.0), ("aa", -1.0), (" ", -1.0)], None))
    core.pre_tokenizer = pre_tokenizers.Split(" ", "isolated")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    assert tokenization.tokenizable_prefix(tokenizer, "a" * 3001, 20) is None
    assert tokenization.is_far_over_limit(tokenizer, "aaa " * 3001, 20)
