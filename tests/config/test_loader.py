"""How files, flags and dicts become a config, and how their mistakes are reported, on a small schema."""

import copy
import json
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import AliasChoices, Field, SecretStr, model_validator

from ramet.config.help import format_help
from ramet.config.loader import load_arguments, load_dict
from ramet.config.stored import changes_to_fixed_options
from ramet.env.config import EnvConfig
from ramet.errors import UserError
from ramet.options import ImportPath, Location, Marker, Options


class AdamW(Options):
    type: Literal["adamw"] = "adamw"
    lr: float = Field(1e-6, gt=0)
    """The learning rate."""
    betas: tuple[float, float] = (0.9, 0.99)


class SGD(Options):
    type: Literal["sgd"] = "sgd"
    lr: float = 0.1
    momentum: float = 0.0


class Lora(Options):
    rank: int = 8


class Sampling(Options):
    temperature: float = Field(1.0, ge=0)
    max_tokens: int = 16


class Source(Options):
    name: str
    env: ImportPath = "builtin"
    args: Annotated[dict[str, Any], Marker.FIXED] = Field(default_factory=dict)
    ratio: float = 1.0
    sampling: Sampling = Sampling()


class Train(Options):
    sampling: Sampling = Sampling()
    source: list[Source] = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def share_sampling(cls, data):
        shared = data.get("sampling", {})
        return data | {"source": [s | {"sampling": shared | s.get("sampling", {})} for s in data.get("source", [])]}


class Model(Options):
    name: Location


class Config(Options):
    seed: Annotated[int, Marker.FIXED] = 0
    name: str | None = None
    shuffle: bool = True
    limit: Literal["auto"] | Annotated[float, Field(gt=0)] = "auto"
    devices: int = Field(1, validation_alias=AliasChoices("devices", "gpus"))
    api_key: SecretStr | None = None
    files: list[Location] | None = None
    optim: Annotated[AdamW | SGD, Field(discriminator="type"), Marker.FIXED] = AdamW()
    second: Annotated[SGD | AdamW, Field(discriminator="type")] | None = None
    lora: Annotated[Lora | None, Marker.FIXED] = None
    greedy: Sampling = Sampling(temperature=0)
    models: dict[str, Model] = Field(default_factory=dict)
    train: Train = Train()

    @model_validator(mode="after")
    def check_devices(self):
        if self.devices > 8:
            raise ValueError("At most 8 devices are supported.")
        return self


SOURCES = """
[[train.source]]
name = "held-out"
ratio = 2

[[train.source]]
name = "v1.5"
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(command="", **files):
    for name, text in files.items():
        Path(f"{name}.toml").write_text(text)
    return load_arguments(Config, [f"@{name}.toml" for name in files] + shlex.split(command))


def refusal(command="", **files):
    with pytest.raises(UserError) as caught:
        load(command, **files)
    return str(caught.value)


def test_files_apply_in_order_and_flags_last():
    load(a="seed = 1\ngpus = 2\nfiles = ['a', 'b']\noptim.lr = 0.5\n[lora]", b="seed = 2\nname = 'b'\ndevices = 3")
    Path("c.toml").write_text("files = ['c']\noptim.betas = [0.1, 0.2]\nname = 'None'")
    expected = Config(seed=5, devices=3, files=["c"], optim=AdamW(lr=0.5, betas=(0.1, 0.2)), lora=Lora())
    assert load("--seed 5 @ a.toml @b.toml @ c.toml") == expected


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--seed -3 --name 007", {"seed": -3, "name": "007"}),
        ("--seed=1e3 --name=1e3", {"seed": 1000, "name": "1e3"}),
        ("--name true --limit .5", {"name": "true", "limit": 0.5}),
        ("--name [x] --limit auto", {"name": "[x]"}),
        ("--no-shuffle --gpus 2", {"shuffle": False, "devices": 2}),
        ("--shuffle False --shuffle", {}),
        ("--lora", {"lora": Lora()}),
        ("--lora.rank 2 --lora", {"lora": Lora(rank=2)}),
        ("--lora.rank 2 --no-lora", {}),
        ("--lora.rank 2 --lora None", {}),
        ("--lora '{rank = 2}' --files '[\"a\"]'", {"lora": Lora(rank=2), "files": ["a"]}),
        ("--lora '{\"rank\": 2}'", {"lora": Lora(rank=2)}),
        ("--greedy.max-tokens 3", {"greedy": Sampling(temperature=0, max_tokens=3)}),
        ("--second.lr 2", {"second": SGD(lr=2)}),
        ("--optim.momentum 0.5 --optim.type sgd", {"optim": SGD(momentum=0.5)}),
        ("--models.my-judge.name org/x", {"models": {"my-judge": Model(name="org/x")}}),
    ],
)
def test_a_flag_is_read_by_the_type_of_its_option(command, expected):
    assert load(command).model_dump() == Config(**expected).model_dump()


def test_another_type_replaces_the_block_and_the_same_type_merges():
    base = "optim = { type = 'adamw', lr = 0.5, betas = [0.1, 0.2] }"
    assert load(a=base, b="optim.type = 'sgd'").optim == SGD()
    assert load("--optim.type sgd", a=base).optim == SGD()
    assert load("--optim.type adamw", a=base).optim == AdamW(lr=0.5, betas=(0.1, 0.2))
    assert load("--optim.lr 3", a="optim.type = 'sgd'").optim == SGD(lr=3)


def test_flags_reach_list_items_and_free_tables():
    prefix = "--train.source.held-out.args"
    first, second = load(
        f"--train.source.v1.5.ratio 3 --train.source.1.env x {prefix}.Top-K 3 {prefix}.id 007 {prefix}.no-cache "
        f"{prefix}.day 2024-01-02 {prefix}.deep.list [1,2]",
        a=SOURCES,
    ).train.source
    assert (first.ratio, second.ratio, second.env) == (2, 3, "x")
    assert first.args == {"Top-K": 3, "id": "007", "no-cache": True, "day": "2024-01-02", "deep": {"list": [1, 2]}}


def test_paths_are_relative_to_what_names_them(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for folder in ("sub/both", "both", "here"):
        Path(folder).mkdir(parents=True)
    Path("sub/a.toml").write_text(
        "files = ['both', 'here', 'org/model', '~/x']\n"
        "train.source = [{name = 'a', env = 'e.py:env'}, {name = 'b', env = 'pkg.mod:env'}, {name = 'c'}]"
    )
    config = load("@ sub/a.toml --train.source.c.env e.py:env")
    assert config.files == [f"{tmp_path}/sub/both", f"{tmp_path}/here", "org/model", f"{tmp_path}/home/x"]
    assert [s.env for s in config.train.source] == [f"{tmp_path}/sub/e.py:env", "pkg.mod:env", f"{tmp_path}/e.py:env"]


def test_a_stored_config_loads_back():
    config = load("--lora --optim.type sgd --train.sampling.temperature 0.5", a=SOURCES)
    Path("config.json").write_text(config.model_dump_json())
    assert load("@ config.json") == config


def test_a_dict_follows_the_same_rules_and_is_left_alone(tmp_path):
    data = {"files": (Path("."),), "name": "None", "optim": {"lr": 2}, "train": {"source": [{"name": "a"}]}}
    original = copy.deepcopy(data)
    config = load_dict(Config, data)
    assert (config.files, config.name, config.optim) == ([str(tmp_path)], None, AdamW(lr=2))
    assert data == original
    with pytest.raises(UserError, match=r"^optim\.lrr: unknown option\. Did you mean optim\.lr\?$"):
        load_dict(Config, {"optim": {"lrr": 1}})
    data["loop"] = data
    with pytest.raises(UserError, match="nested more than"):
        load_dict(Config, data)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nsede = 1", "line 2: sede: unknown option. Did you mean seed?"),
        ("SEED = 1", "line 1: SEED: unknown option. Did you mean seed?"),
        ("rank = 1", "line 1: rank: unknown option. Did you mean lora.rank?"),
        ("[optim]\nseed = 1", "line 2: optim.seed: unknown option. Did you mean seed?"),
        ("[optm]\nlr = 1", "line 2: optm.lr: unknown option. Did you mean optim.lr?"),
        ("lora.zzz = 1", "line 1: lora.zzz: unknown option. Valid here: rank."),
        ("optim.momentum = 1", 'line 1: optim.momentum: not an option of type "adamw", only of "sgd".'),
        ("optim.type = 'adam'", 'line 1: optim.type: must be "adamw" or "sgd", not "adam". Did you mean "adamw"?'),
        ("optim.lr = 0", "line 1: optim.lr: must be above 0, not 0."),
        ("optim.lr = nan", "line 1: optim.lr: must be a finite number, not NaN."),
        ("seed = true", "line 1: seed: must be a whole number, not true."),
        ("seed = 'None'", "line 1: seed: must be a whole number, not None."),
        ("gpus = 1.5", "line 1: gpus: must be a whole number, not 1.5."),
        ("gpus = 1\ndevices = 2", "line 2: devices: this is another name for gpus. Give only one of them."),
        ("name = 7", "line 1: name: must be text, not 7. Put it in quotes."),
        ("api_key = 1234", "line 1: api_key: must be text."),
        ("limit = 'big'", 'line 1: limit: must be "auto" or a number, not "big".'),
        ("limit = -1", "line 1: limit: must be above 0, not -1."),
        ("train.sampling = 1", "line 1: train.sampling: must be a table (with keys such as temperature), not 1."),
        ("[[train.source]]\nratio = 1", "line 1: train.source[0]: name is required."),
        (SOURCES + "ratio = 'x'", 'line 8: train.source[1].ratio: must be a number, not "x".'),
        (
            "train.sampling.temperature = -1" + SOURCES,
            "line 1: train.sampling.temperature: must be at least 0, not -1.",
        ),
        (
            "train.sampling.max_token = 1" + SOURCES,
            "line 1: train.sampling.max_token: unknown option. Did you mean train.sampling.max_tokens?",
        ),
        ("seed = 1\nname = demo\n", "line 2: not valid TOML: Invalid value.\n    name = demo"),
    ],
)
def test_a_mistake_in_a_file_is_reported_once_where_it_was_written(text, message):
    assert refusal(a=text) == f"a.toml, {message}"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--optm.lr 1", "--optm.lr: unknown option. Did you mean --optim.lr?"),
        ("--lr 1", "--lr: unknown option. Did you mean --optim.lr?"),
        ("--greedy.max-tokens x", '--greedy.max-tokens: must be a whole number, not "x".'),
        ("--seed true", "--seed: must be a whole number, not true."),
        ("--seed", "--seed: needs a value."),
        ("--no-seed", "--no-seed: this option cannot be turned off."),
        ("--files a", '--files: must be a list, not "a".'),
        ("--files [a]", "--files: not a valid TOML or JSON list or table."),
        (
            "--train.source.x.ratio 1",
            '--train.source.x.ratio: the list train.source has no item "x". It has: held-out,',
        ),
        ("--devices 9", "At most 8 devices are supported."),
        ("b.toml", "Unexpected argument b.toml. A config file is given as: @ b.toml"),
        ("@", "@ must be followed by a config file."),
        ("@ b.toml", "b.toml: no such file."),
    ],
)
def test_a_mistake_on_the_command_line(command, message):
    reported = refusal(command, a=SOURCES)
    assert reported.startswith(message)
    assert "\n" not in reported


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"seed": }', "line 2: not valid JSON"),
        ('{"seed": 1, "seed": 2}', '"seed" is given twice'),
        ("[1]", "must be an object"),
        ("[" * 100_000, "nested more than"),
    ],
    ids=["syntax", "duplicate", "list", "deep"],
)
def test_a_bad_json_file_is_refused(text, message):
    Path("a.json").write_text(text)
    assert message in refusal("@ a.json")


def test_an_invisible_syntax_error_is_named():
    assert "no-break space" in refusal(a="seed =\N{NO-BREAK SPACE}3")


def test_help_covers_union_members_and_list_items():
    lines = [line.strip() for line in format_help(Config).splitlines()]
    assert lines[lines.index("--optim.lr = 1e-06  [type adamw]") + 1] == "The learning rate."
    assert {
        '--optim.type = "adamw"  ("adamw" | "sgd")',
        "--optim.momentum = 0.0  [type sgd]",
        "--lora = None",
        "--greedy.temperature = 0.0",
        "--train.source.<name>.name  (required)",
        "--models.<name>.name  (required)",
    } <= set(lines)


@pytest.mark.parametrize(
    ("command", "changes"),
    [
        ("--name other --train.source.held-out.ratio 5", []),
        ("--seed 1 --optim.lr 0.5", ["seed: 0 -> 1", "optim.lr: 1e-06 -> 0.5"]),
        ("--optim.type sgd", ['optim.type: "adamw" -> "sgd"']),
        ("--lora", ["lora: None -> on"]),
        ("--train.source.v1.5.args.n 1", ["train.source.v1.5.args.n: added"]),
    ],
)
def test_only_changes_to_fixed_options_are_reported(command, changes):
    stored = json.loads(load(a=SOURCES).model_dump_json())
    stored["train"]["source"].reverse()
    assert changes_to_fixed_options(stored, load(command, a=SOURCES)) == changes
    del stored["seed"], stored["optim"]["lr"], stored["lora"]
    assert changes_to_fixed_options(stored, load(command, a=SOURCES)) == changes


class OneEnv(Options):
    env: EnvConfig


@pytest.fixture
def builtin_env(tmp_path):
    def load(args, *flags, env_id="dataset"):
        (tmp_path / "run.toml").write_text(f'[env]\nid = "{env_id}"\n{args}\n')
        return load_arguments(OneEnv, ["@", str(tmp_path / "run.toml"), *flags])

    return load


def test_a_built_ins_args_have_types_and_paths_beside_their_file(builtin_env, tmp_path):
    (tmp_path / "rows.csv").touch()
    written = 'args = { name = "rows.csv", subset = "main", reward = [{ function = "mine.py:brief" }] }'
    flags = "--env.args.split 2024 --env.args.subset None --env.args.system-prompt true --env.args.reward.0.weight .5"
    config = builtin_env(written, *flags.split())
    args = config.env.args
    reward = args["reward"][0]
    assert (args["name"], reward["function"]) == (str(tmp_path / "rows.csv"), f"{tmp_path}/mine.py:brief")
    assert (args["split"], args["subset"], args["system_prompt"], reward["weight"]) == ("2024", None, "true", 0.5)
    assert load_dict(OneEnv, config.model_dump(mode="json")) == config
    changed = builtin_env(written, *flags.split(), "--env.args.split", "test")
    assert changes_to_fixed_options(config.model_dump(mode="json"), changed) == ['env.args.split: "2024" -> "test"']


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("", "env.args: name is required."),
        ('args.nmae = "a"', "line 3: env.args.nmae: unknown option. Did you mean env.args.name?"),
        ('args.answer = "a"', "line 3: env.args.answer: unknown option. Did you mean env.args.columns.answer?"),
        ('args = { name = "a", reward = "maths" }', 'or a list, not "maths". Did you mean "math"?'),
        ('args = { name = "a", reward = [{ function = "math", wieght = 2 }] }', "mean env.args.reward[0].weight?"),
        ('args = { name = "a", reward = [{ function = "f1" }] }', '"module:function", not "f1".'),
        ('args = { name = "a", reward = [] }', "line 3: env.args: `reward` must list at least one function."),
        ("args = 3", "line 3: env.args: must be a table, not 3."),
    ],
)
def test_a_mistake_in_a_built_ins_args_names_its_file_and_key(builtin_env, args, message):
    with pytest.raises(UserError) as raised:
        builtin_env(args)
    assert "run.toml" in str(raised.value) and str(raised.value).endswith(message)
