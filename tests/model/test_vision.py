"""Images in training, sampling, data files and serving. The numerical results are compared with Hugging Face's."""

import base64
import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import openai
import pyarrow as pa
import pytest
import transformers
from pyarrow import parquet
from safetensors.torch import load_file

import ramet
from ramet.data.config import DataConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.files.images import data_url
from ramet.orchestrate.sft_loader import SFTLoader
from ramet.records import Completion, Request, Turn
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.train.config import TrainerConfig
from tests import tiny, vision_models
from tests.model.helpers import (
    IMAGE_CONVERSATIONS,
    assert_same_gradients,
    for_training,
    gradients,
    image_samples,
    logprob_gap,
    make_sample,
)
from tests.model.parallel.cases import Case
from tests.runs import lines, rl_config, source, steps
from tests.servers import KEY, serving
from tests.training import StepTrainer
from tests.vision_models import picture, user_message


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {family: vision_models.save(tmp_path_factory.mktemp(family), family) for family in vision_models.MODELS}


@pytest.fixture(params=vision_models.MODELS)
def folder(request, folders):
    return folders[request.param]


@pytest.fixture
def web(tmp_path):
    """Serve `tmp_path` over HTTP on loopback, and return its URL."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("budget", [40, 4096])
def test_the_forest_equals_the_hf_model_with_the_tower_trained(folder, budget):
    samples = image_samples(folder)
    hf_model = tiny.hf_model(folder)
    assert samples[0].token_ids.tolist() == samples[2].token_ids.tolist()
    for sample in samples:
        (-vision_models.hf_logprobs(hf_model, folder, sample.token_ids, sample.images)[-3:].sum() / 24).backward()
    model = for_training(folder, "sft", freeze_vision_tower=False)
    metrics = StepTrainer(model, TrainerConfig(micro_batch_tokens=budget)).backward(samples)
    assert_same_gradients(gradients(model.hf_model), gradients(hf_model))
    assert all(weight.grad is not None for weight in model.vision.parameters)
    assert (metrics["tokens/computed"] < metrics["tokens/flat"] / 2) >= (model.shares_prefixes and budget > 40)


@pytest.mark.parametrize("step_tokens", [3, 1024])
def test_the_engine_equals_the_hf_model_and_shares_no_prefix_between_two_images(folder, step_tokens):
    model = for_training(folder)
    renderer = vision_models.renderer(folder)
    hf_model = tiny.hf_model(folder)
    engine = Engine(model, EngineConfig(), 256, str)
    engine.scheduler._step_tokens = step_tokens  # A small step ends in the middle of an image.
    prompts = [renderer.prompt(messages, None, 256) for messages in IMAGE_CONVERSATIONS]
    jobs = [engine.add(Request(ids, 5, temperature=0, images=images)) for ids, images in prompts * 2]
    while engine.busy:
        engine.step()
    for job in jobs:
        expected = vision_models.hf_logprobs(hf_model, folder, job.tokens, job.request.images)[-5:]
        assert job.completion.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
    assert jobs[0].completion.logprobs != pytest.approx(jobs[1].completion.logprobs, abs=1e-3)


def test_a_sampled_image_token_stays_text_in_the_next_turn(folder):
    model = for_training(folder)
    renderer = vision_models.renderer(folder)
    first = IMAGE_CONVERSATIONS[0]
    ids, images = renderer.prompt(first, None, 256)
    request = Request(ids, 3, stop_ids=renderer.stop_ids, images=images)
    completion = Completion([50, vision_models.IMAGE, tiny.END])
    turn = Turn(first, [], request, completion, renderer.reply(request, completion, None), True)
    later, images = renderer.prompt([*first, turn.reply.message, user_message(picture(3))], None, 256, [turn])
    assert later[: len(ids) + 3] == ids + completion.token_ids
    assert sum(len(image.places) for image in images) == later.count(vision_models.IMAGE) - 1
    engine = Engine(model, EngineConfig(), 256, str)
    job = engine.add(Request(later, 4, images=images))
    while engine.busy:
        engine.step()
    assert (
        logprob_gap(model, [make_sample(later, job.completion.token_ids, images, logprob=job.completion.logprobs)])
        < 2e-5
    )
    turn.reply.message["content"] = "plain"
    _, (swapped,) = renderer.prompt([*IMAGE_CONVERSATIONS[1], turn.reply.message, user_message("?")], None, 256, [turn])
    assert swapped.url == data_url(picture(1))


def test_the_tokens_are_the_hf_processors(folders):
    processor = transformers.AutoProcessor.from_pretrained(folders["idefics3"])
    messages = IMAGE_CONVERSATIONS[2]
    text = "<|start|>user\nsee <image> and <image><|end|>\n<|start|>assistant\n"
    expected = processor(text=text, images=[picture(0), picture(2, 16, 8)])["input_ids"][0]
    assert vision_models.renderer(folders["idefics3"]).prompt(messages, None, 256)[0] == expected


@pytest.mark.parametrize(("family", "cp"), [("idefics3", 1), ("qwen3_vl", 2), ("qwen3_5", 1)])
def test_two_ranks_equal_one_although_a_rank_sees_no_image(folders, run_on, family, cp):
    samples = image_samples(folders[family])
    case = Case(folders[family], layout={"cp": cp}, model={"freeze_vision_tower": False}, batches=[samples[3::4]])
    (expected,) = run_on(1, case)
    for observed in run_on(2, case):
        assert_same_gradients(observed["grads"][0], expected["grads"][0])


def test_every_form_of_a_row_gives_the_same_sample(folders, tmp_path, web):
    picture(0).save(tmp_path / "a.png")
    content = (tmp_path / "a.png").read_bytes()
    answer = {"role": "assistant", "content": "ok"}

    def asked(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "what?"}]}, answer]

    rows = [
        {"messages": asked({"type": "image", "image": "a.png"})},
        {"messages": asked({"type": "image", "url": f"{web}/a.png"})},
        {
            "messages": asked(
                {
                    "type": "image_url",
                    "image_url": {"url": f"data:image/png;base64,{base64.b64encode(content).decode()}"},
                }
            )
        },
        {"messages": asked({"type": "image"}), "images": [str(tmp_path / "a.png")]},
        {
            "conversations": [{"from": "human", "value": "<image>what?"}, {"from": "gpt", "value": "ok"}],
            "image": "a.png",
        },
        {"prompt": "what?", "completion": "ok", "image": "a.png"},
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    parquet.write_table(
        pa.Table.from_pylist([rows[-1] | {"image": {"bytes": content, "path": None}}]), tmp_path / "rows.parquet"
    )
    renderer = vision_models.renderer(folders["qwen3_vl"])
    found = []
    for name in ("rows.jsonl", "rows.parquet"):
        config = DataConfig(name=str(tmp_path / name))
        examples = open_sft_dataset(config, 0)
        found += SFTLoader(config, examples, renderer).batch(0, len(examples)).samples
    prompt, (image,) = renderer.prompt([user_message(picture(0), "what?")], None, 256)
    assert len(found) == 7
    for sample in found:
        assert sample.token_ids[: sample.targets["index"][0]].tolist() == prompt
        assert [(one.digest, one.start) for one in sample.images] == [(image.digest, image.start)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "absent.png"}, "absent.png does not exist"),
        ({"image": "rows.jsonl"}, "is none of PNG"),
        ({"image": "data:image/png;base64,AAAA"}, "is none of PNG"),
        ({"image": "cut.png"}, "is damaged"),
        ({"image": "cut.png", "prompt": None, "completion": None, "text": "a"}, "plain text cannot have an image"),
        ({"image": 3}, "an image must be a path"),
        ({"image": "cut.png", "prompt": "<image><image>"}, r"2 place\(s\) for an image, and the row has 1"),
    ],
)
def test_a_bad_image_is_refused_by_file_and_line(folders, tmp_path, row, cause):
    picture(0).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:200])
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "what?", "completion": "ok"} | row))
    config = DataConfig(name=str(tmp_path / "rows.jsonl"))
    with pytest.raises(ramet.UserError, match=f"rows.jsonl:1: .*{cause}"):
        SFTLoader(config, open_sft_dataset(config, 0), vision_models.renderer(folders["qwen3_vl"])).batch(0, 1)


def test_a_text_only_model_refuses_an_image(model_folder):
    with pytest.raises(ramet.UserError, match="ramet supports only text for"):
        vision_models.renderer(model_folder).prompt(IMAGE_CONVERSATIONS[0], None, 256)


def test_rl_leaves_a_frozen_tower_and_exports_the_processor_as_it_was_set(folders, tmp_path):
    settings = {"renderer": {"image_processor": {"do_image_splitting": False}}, "max_steps": 2}
    run = ramet.run("rl", rl_config(folders["idefics3"], tmp_path, [source("looking")], **settings))
    assert max(line["mismatch_kl/mean"] for line in steps(run)) < 1e-9
    before, after = (load_file(each / "model.safetensors") for each in (folders["idefics3"], run / "model"))
    assert {name for name in before if not before[name].equal(after[name])} == {
        name for name in after if "vision_model" not in name and "connector" not in name
    }
    prompt = transformers.AutoProcessor.from_pretrained(run / "model")(text="<image>", images=[picture(0)])
    assert prompt["input_ids"][0].count(vision_models.IMAGE) == 4
    assert lines(run, "episodes")[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png")


def test_the_dataset_environment_shows_its_column_of_images(folders, tmp_path):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "rows.csv").write_text("question,answer,Image\nwhat?,1,a.png\n")
    env = {"id": "dataset", "args": {"name": str(tmp_path / "rows.csv")}}
    config = {"output_dir": str(tmp_path), "model": {"name": str(folders["qwen3_5"])}, "seq_len": 60}
    (episode,) = lines(ramet.run("eval", config | {"source": [{"name": "rows", "env": env}]}), "episodes")
    assert episode["outcome"] == "ok" and episode["messages"][0] == user_message(picture(0), "what?")


def test_a_server_takes_images_from_a_run_and_fetches_only_from_its_hosts(folders, tmp_path, web, monkeypatch):
    picture(0).save(tmp_path / "a.png")
    (tmp_path / "moved").mkdir()
    monkeypatch.setenv("RAMET_API_KEY", KEY)
    folder = folders["qwen3_vl"]
    with serving(folder, "--server.image_hosts", '["127.0.0.1"]') as server:
        client = openai.OpenAI(base_url=f"{server.base_url}/v1", api_key=KEY, max_retries=0)

        def ask(url):
            messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
            asked = {"model": str(folder), "messages": messages, "max_tokens": 3, "temperature": 0, "logprobs": True}
            return [entry.logprob for entry in client.chat.completions.create(**asked).choices[0].logprobs.content]

        assert ask(f"{web}/a.png") == pytest.approx(ask(data_url(picture(0))), abs=1e-5)
        assert ask(data_url(picture(1))) != pytest.approx(ask(data_url(picture(0))), abs=1e-3)
        for url, cause in {
            f"{web.replace('127.0.0.1', 'localhost')}/a.png": "image_hosts",
            f"{web}/moved": "the answer is 301",
            str(tmp_path / "a.png"): "with a URL",
        }.items():
            with pytest.raises(openai.BadRequestError, match=cause):
                ask(url)
        config = rl_config(folder, tmp_path, [source("looking")], inference={"base_urls": [str(server.base_url)]})
        config["trainer"]["model"] = {"freeze_vision_tower": False}
        assert max(line["mismatch_kl/mean"] for line in steps(ramet.run("rl", config))) < 1e-9
