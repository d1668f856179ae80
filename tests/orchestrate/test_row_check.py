"""The rows of an SFT run are checked before its first step."""

import json

import pytest

import ramet
from ramet.cli import main
from ramet.orchestrate import row_check
from ramet.recipes.sft import Validation
from tests import tiny
from tests.runs import lines, steps

ALTERNATING = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}" + tiny.TEMPLATE
)


def row(question, answer="ab"):
    return {"messages": [{"role": "user", "content": str(question)}, {"role": "assistant", "content": answer}]}


def two_questions():
    return {"messages": [{"role": "user", "content": "first"}, *row("second")["messages"]]}


def write(file, rows):
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


@pytest.fixture
def configure(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(row_check, "CHUNK_ROWS", 8)  # so that a few dozen rows go to several processes
    (tmp_path / "chat.jinja").write_text(ALTERNATING)

    def configure(rows, data=None, **top):
        return {
            "output_dir": str(tmp_path),
            "run": {"name": "run"},
            "model": {"name": str(model_folder)},
            "renderer": {"chat_template": str(tmp_path / "chat.jinja")},
            "data": {"name": write(tmp_path / "rows.jsonl", rows), "batch_size": 20, "shuffle": False} | (data or {}),
        } | top

    return configure


def dry_run(config, folder):
    (folder / "sft.json").write_text(json.dumps(config))
    main._dispatch(["sft", "@", str(folder / "sft.json"), "--dry-run"])


def test_late_rows_that_cannot_be_trained_are_all_named_before_step_1(configure, tmp_path):
    rows = [row(number) for number in range(60)]
    rows[40] = rows[55] = two_questions()
    rows[50] = {"messages": row("no answer")["messages"][:1]}
    for start in (lambda config: ramet.run("sft", config), lambda config: dry_run(config, tmp_path)):
        with pytest.raises(ramet.UserError) as refusal:
            start(configure(rows))
        for part in ("3 cannot", "rows.jsonl:41", "must alternate", "rows.jsonl:51", "rows.jsonl:56", "drop_invalid"):
            assert part in str(refusal.value)
        assert not (tmp_path / "run").exists()
    run = ramet.run("sft", configure(rows, {"drop_invalid_rows": True}))
    assert [metrics["data/dropped"] for metrics in steps(run)] == [0, 0, 3]


def test_a_resume_checks_only_the_rows_that_it_newly_reaches(configure, monkeypatch):
    rows = [row(number) for number in range(60)]
    rows[45] = two_questions()
    checked = []
    run_check = row_check.RowCheck.run

    def counting(check, *arguments):
        checked.append((int(check.read.sum()), int(check.rendered.sum())))
        return run_check(check, *arguments)

    monkeypatch.setattr(row_check.RowCheck, "run", counting)
    for max_steps in (1, 1, 2):
        run = ramet.run("sft", configure(rows, max_steps=max_steps), resume=True)
    assert checked == [(60, 20), (20, 20)]
    with pytest.raises(ramet.UserError, match=r"rows\.jsonl:46"):
        ramet.run("sft", configure(rows, max_steps=3), resume=True)
    ramet.run("sft", configure(rows, {"drop_invalid_rows": True}, max_steps=3), resume=True)
    assert [metrics["data/dropped"] for metrics in steps(run)] == [0, 0, 1]


def test_rows_are_trained_whole_up_to_the_models_limit(configure, tmp_path):
    (first,) = steps(ramet.run("sft", configure([row("long", "x" * 2500)])))
    assert (first["tokens/trained"], first["data/cut"]) == (2501, 0)

    short_model = {"model": {"name": str(tiny.save(tmp_path / "short", max_position_embeddings=64))}}
    rows = [row("fits"), row("too long", "x" * 100)]
    with pytest.raises(ramet.UserError, match=r"rows\.jsonl:2: this row has 12\d tokens.*data\.seq_len = 64"):
        ramet.run("sft", configure(rows, **short_model), clean=True)
    (first,) = steps(ramet.run("sft", configure(rows, {"seq_len": 64}, **short_model), clean=True))
    assert first["data/cut"] == 1


def test_a_token_outside_the_embedding_is_found(configure, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(model := tiny.save(tmp_path / "model"))
    with pytest.raises(ramet.UserError, match=rf"rows\.jsonl:2: .*'<new>' \(id {tiny.VOCABULARY}\)"):
        ramet.run("sft", configure([row("old"), row("a <new> token")], model={"name": str(model)}))


def test_a_step_that_trains_nothing_logs_no_loss(configure):
    run = ramet.run("sft", configure([row(1), row("x" * 80), row(3)], {"batch_size": 1, "seq_len": 60}))
    assert ["loss/mean" in metrics for metrics in steps(run)] == [True, False, True]


def test_validation_rows_are_held_out(configure, tmp_path, monkeypatch):
    rows = [row(number) for number in range(30)]
    leaky = write(tmp_path / "val.jsonl", [row("new"), {"prompt": "25", "completion": "ab"}])
    with pytest.raises(ramet.UserError, match=r"(?s)val\.jsonl:2 is the same as .*rows\.jsonl:26.*allow_overlap"):
        ramet.run("sft", configure(rows, val={"data": {"name": leaky}}))
    run = ramet.run("sft", configure(rows, val={"data": {"name": leaky}, "allow_overlap": True}))
    assert "val/loss" in lines(run, "metrics")[0]

    write(tmp_path / "folder/train.jsonl", rows)
    write(tmp_path / "folder/test.jsonl", [row("held out")])
    validated = []
    measure = Validation.measure

    def noting(validation, step):
        validated.append(validation._loader.dataset.row(0).location)
        return measure(validation, step)

    monkeypatch.setattr(Validation, "measure", noting)
    folder = {"name": str(tmp_path / "folder")}
    ramet.run("sft", configure(rows, folder, val={"data": folder}), clean=True)
    assert set(validated) == {f"{tmp_path}/folder/test.jsonl:1"}
