"""Each key that only prime-rl takes is refused with advice, and the advice names keys that ramet has."""

import json
import re

import pytest

from ramet.cli.serve import ServeConfig
from ramet.config.loader import load_arguments, load_dict
from ramet.config.option_types import TYPE_KEY, OptionType
from ramet.config.prime_rl import advice_for
from ramet.config.schemas import EvalConfig, RLConfig, SFTConfig
from ramet.errors import UserError

each_command = pytest.mark.parametrize("schema", [RLConfig, SFTConfig, EvalConfig, ServeConfig])

PRIME_RL_FILE = """\
model.name = "some/model"
[wandb]
project = "p"
[trainer.ckpt]
[[orchestrator.train.source]]
name = "a"
env.id = "my_env:env"
serve.address = "x"
[[orchestrator.train.source]]
name = "b"
env.id = "my_env:env"
serve.address = "y"
"""


def accepts(option, parts, value=None):
    """Return whether the schema has that key, and takes that value there."""
    for part in parts:
        table = option.item or option
        if not (table.accepts_anything or table.entry or table.canonical_name(part)):
            return False
        option = table.child(part)
        if part == TYPE_KEY and table.is_discriminated:
            option.choices = list(table.members)
    if value is None or option.accepts_anything:
        return True
    if isinstance(value, dict | list):
        return bool(option.item if isinstance(value, list) else option.models or option.entry)
    if isinstance(value, bool):
        return option.accepts_bool
    return value in option.choices or str in option.scalars


def parse_pattern(pattern):
    """Return the parts of a pattern's key, and its value if it has one."""
    key, _, value = pattern.partition("=")
    return key.split("."), {"": None, "{}": {}, "[]": []}.get(value, value)


@each_command
def test_every_entry_is_refused_with_its_advice(schema):
    assert advice_for(schema.__name__)
    for pattern, advice in advice_for(schema.__name__).items():
        parts, value = parse_pattern(pattern)
        assert not accepts(OptionType.from_annotation(schema), parts, value), f"{pattern} is ramet's own"
        config = 1 if value is None else value
        for part in reversed(parts):
            config = {part: [config] if part == "source" else config}
        with pytest.raises(UserError) as refusal:
            load_dict(schema, config)
        written = ".".join(parts).replace("source.", "source[0].")
        assert f"{written} (from prime-rl): {advice}" in str(refusal.value).split("\n")


@each_command
def test_advice_names_only_keys_that_exist(schema):
    for pattern, advice in advice_for(schema.__name__).items():
        refused, _ = parse_pattern(pattern)
        assert "{" not in advice
        for named in re.findall(r"`(.*?)`", advice):
            key, _, value = named.partition(" = ")
            # The advice may name a key from the top, or from a table that holds the refused key.
            places = [refused[:depth] + key.split(".") for depth in range(len(refused))]
            given = json.loads(value) if value else None
            assert any(accepts(OptionType.from_annotation(schema), parts, given) for parts in places), (
                f"{pattern}: {named}"
            )


@pytest.mark.parametrize(
    ("flag", "feature"),
    [
        ("--trainer.model.moe.dispatch.type=deepep", "DeepEP"),
        ("--weight-broadcast.type=nixl", "NIXL"),
        ("--inference.deployment.type=disaggregated", "prefill/decode disaggregation"),
        ("--trainer.model.quantization.type=mxfp8", "MXFP8"),
        ("--trainer.model.cp-style=ring", "ring attention"),
        ("--trainer.model.offload=full", "gradient offload"),
        ("--monitors.prime", "Prime's hosted monitor"),
    ],
)
def test_what_is_not_there_yet_is_refused_by_name(flag, feature):
    with pytest.raises(UserError, match=rf"{flag.partition('=')[0]} \(from prime-rl\): {feature} is not supported yet"):
        load_arguments(RLConfig, [flag])


def test_a_file_gets_all_its_advice_at_once_and_each_piece_once(tmp_path):
    file = tmp_path / "rl.toml"
    file.write_text(PRIME_RL_FILE)
    with pytest.raises(UserError) as refusal:
        load_arguments(RLConfig, ["@", str(file)])
    assert [line.partition(" (from prime-rl)")[0] for line in str(refusal.value).split("\n")] == [
        f"{file}, line 2: wandb",
        f"{file}, line 4: trainer.ckpt",
        f"{file}, line 8: orchestrator.train.source[0].serve",
    ]


def test_the_same_names_are_free_in_an_environments_arguments():
    arguments = {"log": 1, "num_examples": 2, "serve": 3}
    source = {"name": "a", "env": {"id": "my_env:env", "args": arguments}}
    assert load_dict(EvalConfig, {"model": {"name": "some/model"}, "source": [source]}).source[0].env.args == arguments
