"""The text of each token in an episode record. tests/orchestrate covers the records of long episodes."""

from ramet.rundir.episode_records import make_token_texts
from tests import tiny


def test_a_character_that_is_split_over_tokens_is_recorded_whole():
    tokenizer = tiny.tokenizer()
    texts = make_token_texts(tokenizer.decode)(tokenizer.encode("the ∑🌱") + tokenizer.encode("é")[:1])
    assert texts == ["the", " ", "", "", "∑", "", "", "", "🌱", "\ufffd"]
