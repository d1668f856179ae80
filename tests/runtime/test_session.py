"""The verbs of a `Session` on one device, against plain autograd and `torch.optim` on the Hugging Face model."""

import asyncio
import gc
import json
import math
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch

import ramet
from ramet.cli import export
from ramet.runtime.worker import ModelWorker
from ramet.sample.engine.core import Engine
from ramet.train import trainer
from tests import tiny
from tests.runtime.reference import (
    KEEPS_GRADIENT,
    assert_same_gradient,
    assert_sampled_from,
    coupled_loss,
    gradient_of,
    preference_batch,
    selected_logprobs,
    session_config,
    weighted_loss,
)

HELLO = [{"role": "user", "content": "hi"}]
LORA = {"model": {"lora": {"rank": 4, "alpha": 12}}}


@pytest.fixture(autouse=True)
def quick_collections():
    """Closing a session collects garbage, which is slow if it has to walk all that the libraries have loaded."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def session(model_folder):
    with ramet.Session(session_config(model_folder, trainer={"optim": KEEPS_GRADIENT})) as session:
        yield session


@pytest.fixture(scope="module")
def unchanged(tiny_folder):
    """A session for the tests that change nothing in it."""
    with ramet.Session(session_config(tiny_folder())) as session:
        yield session


def train(session, steps=1, lr=1e-2):
    for _ in range(steps):
        session.forward_backward(preference_batch())
        session.optim_step(lr)


def scores(session):
    return torch.cat(session.forward(preference_batch(seed=9)))


def test_forward_gives_the_logprobs_of_the_weighted_tokens(unchanged, model_folder):
    batch = [*preference_batch(), ramet.Example([5, 6, 7], [0, 0, 0])]
    expected = selected_logprobs(tiny.hf_model(model_folder), batch)
    for actual, wanted in zip(unchanged.forward(batch), expected, strict=True):
        assert actual.shape == wanted.shape and torch.allclose(actual, wanted, atol=1e-5)
    assert unchanged.forward([]) == []


@pytest.mark.parametrize("calls", [1, 2, 8])
def test_calls_add_up_to_the_gradient_of_the_summed_loss(session, model_folder, tmp_path, calls):
    batch = preference_batch()
    reference = tiny.hf_model(model_folder)
    expected = weighted_loss(reference, batch)
    expected.backward()
    total = 0
    for start in range(calls):
        total += session.forward_backward(batch[start::calls])["loss"]
        session.sample([[5, 6]], max_tokens=2)  # Sampling in between neither hangs nor disturbs the gradient.
    assert total == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradient(gradient_of(session, tmp_path / "save"), reference)


@pytest.mark.parametrize(("budget", "micro_batches"), [(4096, 1), (60, 2), (20, 8)])
def test_a_loss_over_whole_sequences_equals_autograd(model_folder, tmp_path, monkeypatch, budget, micro_batches):
    batch = preference_batch()
    reference = tiny.hf_model(model_folder)
    expected = coupled_loss(selected_logprobs(reference, batch))
    expected.backward()
    passes = []
    score_forest = trainer.score_forest
    monkeypatch.setattr(trainer, "score_forest", lambda *arguments: passes.append(1) or score_forest(*arguments))

    options = {"optim": KEEPS_GRADIENT, "micro_batch_tokens": budget}
    with ramet.Session(session_config(model_folder, trainer=options)) as session:
        assert session.forward_backward(batch, loss=coupled_loss)["loss"] == pytest.approx(expected.item(), rel=1e-5)
        assert len(passes) == micro_batches
        assert_same_gradient(gradient_of(session, tmp_path / "save"), reference)


def test_a_loss_function_runs_on_the_callers_thread_and_may_have_its_own_parameters(session, model_folder, tmp_path):
    batch = preference_batch()
    scale = torch.tensor(2.0, requires_grad=True)
    threads = []

    def loss(logprobs):
        threads.append(threading.current_thread())
        return scale * logprobs[0].sum()  # The other examples are not used.

    with torch.no_grad():
        session.forward_backward(batch, loss)
    reference = tiny.hf_model(model_folder)
    total = selected_logprobs(reference, batch)[0].sum()
    (2 * total).backward()
    assert threads == [threading.current_thread()] and scale.grad.item() == pytest.approx(total.item(), rel=1e-5)
    assert_same_gradient(gradient_of(session, tmp_path / "save"), reference)


def test_steps_equal_those_of_torchs_adamw(model_folder):
    reference = tiny.hf_model(model_folder)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=1e-3, weight_decay=0.1)
    with ramet.Session(session_config(model_folder, trainer={"optim": {"lr": 1e-3, "weight_decay": 0.1}})) as session:
        for step in range(3):
            weighted_loss(reference, preference_batch(step)).backward()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            session.forward_backward(preference_batch(step))
            assert session.optim_step()["optim/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
            assert_sampled_from(session, reference)
        assert session.version == 3


def test_a_step_without_a_finite_gradient_changes_nothing(session):
    before = scores(session)
    assert session.optim_step(1.0)["optim/grad_norm"] == 0
    session.forward_backward(preference_batch())
    session.zero_grad()
    assert session.optim_step(1.0)["optim/grad_norm"] == 0
    session.forward_backward(preference_batch(), lambda logprobs: logprobs[0].sum() * math.inf)
    assert session.optim_step(1.0)["optim/skipped"] == 1
    assert session.version == 0 and scores(session).equal(before)


@pytest.mark.parametrize("sampling", [{"temperature": 0.7}, {"top_k": 5}, {"top_p": 0.6, "temperature": 1.3}])
def test_a_reply_as_an_example_is_scored_as_it_was_sampled(session, sampling):
    [replies] = session.sample([session.render(HELLO)], n=4, max_tokens=5, **sampling)
    batch = [reply.as_example(1.0) for reply in replies]
    for reply, logprobs in zip(replies, session.forward(batch), strict=True):
        assert logprobs.tolist() == pytest.approx(reply.logprobs, abs=1e-4)
    metrics = session.forward_backward(batch, lambda logprobs: torch.cat(logprobs).sum())
    assert metrics["mismatch_kl/mean"] < 1e-8


def test_a_token_loss_averaged_over_a_step_equals_ppo(session, model_folder, tmp_path):
    [replies] = session.sample([session.render(HELLO)], n=6, max_tokens=5, seed=1)
    advantages = [1.0, -0.5, 0.0, 2.0, -1.0, 0.3]
    batch = [reply.as_example(advantage) for reply, advantage in zip(replies, advantages, strict=True)]
    train(session, lr=3e-3)  # The replies are now off-policy, so some ratios are clipped.
    session.export(tmp_path / "model")

    reference = tiny.hf_model(tmp_path / "model")
    losses = []
    for reply, advantage, logprobs in zip(replies, advantages, selected_logprobs(reference, batch), strict=True):
        if advantage:
            ratios = (logprobs - torch.tensor(reply.logprobs)).exp()
            losses.append(torch.maximum(-advantage * ratios, -advantage * ratios.clamp(0.9, 1.1)))
    torch.cat(losses).mean().backward()

    loss = ramet.TokenLoss({"type": "ppo", "ratio_low": 0.9, "ratio_high": 1.1}).averaged_over(batch)
    clipped = [session.forward_backward(part, loss)["outside_trust_region/rl"] for part in (batch[:2], batch[2:])]
    assert 0 < sum(clipped) < 1
    assert_same_gradient(gradient_of(session, tmp_path / "save"), reference)


def test_a_seed_repeats_the_replies_and_no_seed_does_not(unchanged):
    def sample(**seed):
        groups = unchanged.sample([[5, 6], [5, 6]], n=3, max_tokens=8, **seed)
        return [tuple(reply.token_ids) for replies in groups for reply in replies]

    assert sample(seed=0) == sample(seed=0) != sample(seed=1)
    assert len({*sample(), *sample()}) == 12


def test_a_reply_says_what_ended_it(unchanged):
    [[long], [short]] = unchanged.sample([[5] * 94, [5]], max_tokens=4, temperature=0, stop=None)
    assert (len(long.token_ids), long.finish_reason) == (2, "context")
    assert (len(short.token_ids), short.finish_reason) == (4, "length")
    assert short.text == unchanged.tokenizer.decode(short.token_ids)
    assert unchanged.parse(short)["role"] == "assistant"


def test_rendering_equals_the_chat_template(unchanged):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    assert unchanged.render(HELLO) == prompt
    [example] = unchanged.render_examples([*HELLO, {"role": "assistant", "content": "yes"}])
    trained = [token for token, weight in zip(example.token_ids, example.weights, strict=True) if weight]
    assert example.token_ids[: len(prompt)] == prompt and tokenizer.decode(trained) == "yes<|end|>"


@pytest.mark.parametrize("options", [{}, LORA, {"optim": {"type": "muon"}}], ids=["full", "lora", "muon"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_after_load_all_is_as_it_was_at_the_save(model_folder, tmp_path, options, steps_before):
    with ramet.Session(session_config(model_folder, trainer=options)) as session:
        train(session, steps_before)
        session.save(tmp_path / "save", {"step": steps_before})
        session.export(tmp_path / "model")
        train(session, 2)
        expected = scores(session)
        session.sample([session.render(HELLO)], max_tokens=2)  # The cache now holds this prompt, from other weights.
        session.forward_backward(preference_batch(5))  # This gradient must not survive the load.

        assert session.load(tmp_path / "save") == {"step": steps_before}
        assert session.version == steps_before + 3
        assert_sampled_from(session, tiny.hf_model(tmp_path / "model"))
        train(session, 2)
        assert scores(session).equal(expected)


def test_a_save_is_a_checkpoint_for_the_other_tools(session, model_folder, tmp_path):
    train(session)
    session.save(tmp_path / "save")
    export.main([str(tmp_path / "save"), str(tmp_path / "model")])
    assert_sampled_from(session, tiny.hf_model(tmp_path / "model"))
    with ramet.Session(session_config(tmp_path / "save"), frozen=True) as frozen:
        assert torch.allclose(scores(frozen), scores(session), atol=1e-5)
        assert_sampled_from(frozen, tiny.hf_model(tmp_path / "model"))
        with pytest.raises(ramet.UserError, match="frozen"):
            frozen.forward_backward(preference_batch())
    config = {"model": {"name": str(model_folder)}, "data": {"type": "fake"}, "output_dir": str(tmp_path)}
    with pytest.raises(ramet.UserError, match="saved by a session"):
        ramet.run("sft", config, resume=tmp_path / "save")


def test_nothing_but_an_earlier_save_is_replaced(session, model_folder, tmp_path):
    session.save(tmp_path / "save", {"step": 1})
    session.save(tmp_path / "save", {"step": 2})
    with (
        ramet.Session(session_config(tmp_path / "save", trainer=LORA)) as on_top,
        pytest.raises(ramet.UserError, match="still needs it"),
    ):
        on_top.save(tmp_path / "save")
    (tmp_path / "save" / "notes.txt").write_text("mine")
    with pytest.raises(ramet.UserError, match=r"would delete .*notes\.txt"):
        session.save(tmp_path / "save")
    with pytest.raises(ramet.UserError, match="neither an empty folder nor an earlier save"):
        session.save(model_folder)
    with pytest.raises(ramet.UserError, match="not an empty folder"):
        session.export(tmp_path / "save")
    with pytest.raises(ramet.UserError, match="plain JSON"):
        session.save(tmp_path / "other", {"step": object()})
    assert session.load(tmp_path / "save") == {"step": 2} and sorted(tmp_path.iterdir()) == [tmp_path / "save"]


@pytest.mark.parametrize(
    ("family", "saved", "loading", "reason"),
    [
        ("qwen3", {}, {}, "of another model"),
        ("llama", LORA, {}, "holds a LoRA adapter"),
        ("llama", {}, LORA, "holds a whole model"),
        ("mistral", LORA, LORA, "other base weights"),
        ("llama", LORA, {"model": {"lora": {"rank": 4, "alpha": 1}}}, "another rank, alpha"),
        ("llama", {"optim": {"type": "muon"}}, {}, "optimizer muon"),
    ],
)
def test_a_save_that_does_not_fit_is_refused_before_anything_changes(
    tiny_folder, tmp_path, family, saved, loading, reason
):
    with ramet.Session(session_config(tiny_folder(family), trainer=saved)) as other:
        train(other)
        other.save(tmp_path / "save")
    with ramet.Session(session_config(tiny_folder("llama"), trainer=loading)) as session:
        before = scores(session)
        with pytest.raises(ramet.UserError, match=reason):
            session.load(tmp_path / "save")
        assert session.version == 0 and scores(session).equal(before)


def example(token_ids=(5, 6), weights=(0, 1), **more):
    return [ramet.Example(token_ids, weights, **more)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.forward(example(weights=[1, 1])), "weight on its first token"),
        (lambda s: s.forward(example(weights=[0])), "2 tokens and 1 weights"),
        (lambda s: s.forward(example(weights=[0, math.nan])), "not finite"),
        (lambda s: s.forward(example(weights="01")), "list of numbers"),
        (lambda s: s.forward(example([5, tiny.VOCABULARY])), "does not exist"),
        (lambda s: s.forward(example([5, -100])), "-100, which does not exist"),
        (lambda s: s.forward(example([5.5, 6])), "list of token ids"),
        (lambda s: s.forward(example("hi")), "turn text into ids"),
        (lambda s: s.forward(example([], [])), "at least one"),
        (lambda s: s.forward(example([5] * 5000, [0] * 5000)), "at most 4096"),
        (lambda s: s.forward(example(temperature=-1)), "temperature"),
        (lambda s: s.forward(example()[0]), "must be a list"),
        (lambda s: s.forward([[5, 6]]), "must be a ramet.Example"),
        (lambda s: s.forward_backward(example(), lambda logprobs: 1.0), "not a float"),
        (lambda s: s.forward_backward(example() * 2, torch.cat), r"not shape \[2\]"),
        (lambda s: s.forward_backward(example(), lambda logprobs: logprobs[0].detach()), "no gradient"),
        (lambda s: s.forward_backward(example(), "ppo"), "function or a ramet.TokenLoss"),
        (lambda s: s.forward_backward(example(), ramet.TokenLoss()), "as_example"),
        (lambda s: ramet.TokenLoss({"type": "pop"}), "ppo"),
        (lambda s: s.optim_step(-1), "lr must be"),
        (lambda s: s.sample([5, 6]), r"sample\(\[prompt\]\)"),
        (lambda s: s.sample(["hi"]), "turn text into ids"),
        (lambda s: s.sample([[5] * 96]), r"seq_len \(96\)"),
        (lambda s: s.sample([[5]], n=0), "n = 0"),
        (lambda s: s.sample([[5]], top_p=1.5), "top_p = 1.5"),
        (lambda s: s.render("hi"), "must be a list"),
        (lambda s: s.render(HELLO, enable_thinking=False), "never reads enable_thinking"),
        (lambda s: s.render(HELLO, add_generation_prompt=False), "use render_examples"),
        (lambda s: s.render([{"role": "user", "text": "hi"}]), 'no "content"'),
        (lambda s: s.render_examples(HELLO), "nothing to train on"),
        (lambda s: s.render_examples([*HELLO, {"role": "Assistant", "content": "ho"}]), "nothing to train on"),
        (lambda s: s.parse("hi"), "not a str"),
        (lambda s: s.load("/no/such/save"), "not a checkpoint"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_session_as_it_was(unchanged, call, message):
    with pytest.raises(ramet.UserError, match=message):
        call(unchanged)
    assert unchanged.optim_step()["optim/grad_norm"] == 0 and unchanged.version == 0


def test_arrays_and_tensors_serve_as_lists(unchanged):
    as_lists = unchanged.forward(example([5, 6, 7], [0, 0, 2]))[0]
    as_tensors = unchanged.forward(example(torch.tensor([5, 6, 7]), np.array([False, False, True])))[0]
    assert as_lists.equal(as_tensors) and len(as_lists) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainer": {"loss": {"type": "ppo"}}}, "ramet.TokenLoss"),
        ({"trainer": {"scheduler": {"type": "cosine"}}}, "optim_step"),
        ({"max_steps": 3}, "max_steps"),
        ({"seq_len": 10**6}, "seq_len"),
        ({"deployment": {"num_train_nodes": 2}}, "Slurm job"),
    ],
)
def test_a_key_that_a_session_cannot_honour_is_refused(model_folder, options, message):
    with pytest.raises(ramet.UserError, match=message):
        ramet.Session(session_config(model_folder, **options))


def test_a_failed_pass_discards_the_gradient_and_a_failed_sampler_leaves_the_weights(session, tmp_path, monkeypatch):
    def exhaust_memory(*_):
        raise MemoryError

    session.forward_backward(preference_batch())
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(trainer, "score_forest", exhaust_memory)
        session.forward_backward(preference_batch())
    assert session.optim_step()["optim/grad_norm"] == 0

    monkeypatch.setattr(Engine, "step", exhaust_memory)
    for _ in range(2):
        with pytest.raises(MemoryError):
            session.sample([[5]], n=2)
    train(session)
    session.save(tmp_path / "save")
    assert session.version == 1 and (tmp_path / "save" / "state.json").exists()


async def test_a_session_works_inside_a_running_loop_and_ends_when_it_is_dropped(model_folder):
    """This is how a notebook uses it."""
    threads_before = set(threading.enumerate())
    session = ramet.Session({"model": {"name": str(model_folder)}})
    assert_sampled_from(session, tiny.hf_model(model_folder))
    del session
    gc.collect()
    assert {thread.name for thread in set(threading.enumerate()) - threads_before} <= {"clock"}


def test_a_closed_session_says_so(session):
    session.close()
    with pytest.raises(ramet.UserError, match="closed"):
        session.sample([[5]])


async def test_sampling_and_training_may_overlap_in_an_async_session(model_folder):
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        sampling = asyncio.create_task(session.sample([[5, 6]], n=4, max_tokens=90, seed=0))
        await asyncio.sleep(0)
        await session.forward_backward(preference_batch(), coupled_loss)
        await session.sample([[5]], max_tokens=1)
        await session.optim_step(1e-2)
        [[later]] = await session.sample([[5]], max_tokens=1)
        [replies] = await sampling
    assert later.completion.versions == [1]
    assert all(reply.completion.versions[0] == 0 for reply in replies)


async def test_training_verbs_take_effect_in_the_order_of_their_calls(model_folder):
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        _, step = await asyncio.gather(session.forward_backward(preference_batch(), coupled_loss), session.optim_step())
        assert step["optim/grad_norm"] > 0
        await asyncio.gather(session.forward_backward(preference_batch()), session.zero_grad())
        assert (await session.optim_step())["optim/grad_norm"] == 0


@pytest.mark.parametrize("on_copied", [None, lambda: None], ids=["waiting", "in the background"])
async def test_forward_save_and_export_see_the_updates_that_were_started_before_them(model_folder, tmp_path, on_copied):
    batch = preference_batch()
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        await session.forward_backward(batch)
        await session.optim_step(1e-2)
        expected = torch.cat(await session.forward(batch))
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        _, _, queued, *_ = await asyncio.gather(
            session.forward_backward(batch),
            session.optim_step(1e-2),
            session.forward(batch),
            session.save(tmp_path / "save", on_copied=on_copied),
            session.export(tmp_path / "export"),
            session.forward_backward(batch),
            session.optim_step(1e-2),
        )
        assert not torch.allclose(torch.cat(await session.forward(batch)), expected, atol=1e-2)
        assert torch.equal(torch.cat(queued), expected)
        await session.load(tmp_path / "save")
        assert torch.equal(torch.cat(await session.forward(batch)), expected)
    exported = selected_logprobs(tiny.hf_model(tmp_path / "export"), batch)
    assert torch.allclose(torch.cat(exported), expected, atol=1e-4)


async def test_closing_ends_a_request_in_flight_and_is_for_good(model_folder):
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        sampling = asyncio.create_task(session.sample([[5]], n=4, max_tokens=90))
        await session.sample([[5]], max_tokens=1)
    with pytest.raises(ramet.UserError, match="was closed"):
        await asyncio.wait_for(sampling, 60)
    with pytest.raises(ramet.UserError, match="only once"):
        await session.__aenter__()


async def test_a_save_that_has_begun_outlasts_a_cancellation(model_folder, tmp_path):
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        saving = asyncio.create_task(session.save(tmp_path / "save", {"step": 1}, on_copied=lambda: saving.cancel()))
        await asyncio.wait([saving])
    async with ramet.AsyncSession(session_config(model_folder), checkpoint=tmp_path / "save") as session:
        assert await session.load(tmp_path / "save") == {"step": 1}
    with pytest.raises(ramet.UserError, match="not a checkpoint"):
        ramet.AsyncSession(session_config(model_folder), checkpoint=tmp_path)


async def test_an_unused_sampler_gets_new_weights_only_when_it_catches_up(model_folder, monkeypatch):
    published = []
    publish = Engine.publish
    monkeypatch.setattr(Engine, "publish", lambda self, version: published.append(version) or publish(self, version))
    async with ramet.AsyncSession(session_config(model_folder)) as session:
        await session.forward_backward(preference_batch())
        await session.optim_step()
        assert published == []
        await session.sampler.catch_up()
        assert published == [1]
        await session.sampler.catch_up()
        await session.sample([[5]], max_tokens=1)
        assert published == [1]


@pytest.mark.parametrize("verb", ["forward_backward", "optim_step", "load"])
def test_after_ctrl_c_the_version_and_the_samples_match_the_weights(session, tmp_path, monkeypatch, verb):
    session.save(tmp_path / "save")
    session.sample([[5]], max_tokens=1)
    session.forward_backward(preference_batch())
    arguments = {"forward_backward": preference_batch(1), "optim_step": 1e-2, "load": tmp_path / "save"}
    method = getattr(ModelWorker, verb)
    is_waiting = threading.Event()
    was_interrupted = threading.Event()
    submit = asyncio.run_coroutine_threadsafe

    def submit_and_report_the_wait(work, loop):
        future = submit(work, loop)
        result = future.result
        future.result = lambda: is_waiting.set() or result()
        return future

    def interrupt(*_):
        was_interrupted.set()
        raise KeyboardInterrupt

    def press_ctrl_c_first(*worker_arguments):
        is_waiting.wait()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        while not was_interrupted.wait(1):  # A signal that comes just before a thread blocks does not wake it.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        return method(*worker_arguments)

    previous_handler = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(asyncio, "run_coroutine_threadsafe", submit_and_report_the_wait)
            patch.setattr(ModelWorker, verb, press_ctrl_c_first)
            getattr(session, verb)(arguments[verb])
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert session.version == (0 if verb == "forward_backward" else 1)
    session.zero_grad()
    assert session.optim_step()["optim/grad_norm"] == 0
    session.export(tmp_path / "model")
    assert_sampled_from(session, tiny.hf_model(tmp_path / "model"))


def test_half_loaded_weights_are_not_written(session, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("The disk is gone.")

    session.save(tmp_path / "save")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk"):
        patch.setattr(trainer.tensor_store, "load_into", fail)
        session.load(tmp_path / "save")
    for write in (session.save, session.export):
        with pytest.raises(ramet.RunError, match="failed to load"):
            write(tmp_path / "other")
    session.load(tmp_path / "save")
    session.export(tmp_path / "other")


def test_closing_frees_the_weights(session):
    session.sample([[5]], max_tokens=2)
    train(session)
    weight = weakref.ref(next(session._session.local_worker.model.parameters()))
    session.close()
    assert weight() is None


def test_a_session_may_be_collected_on_its_own_device_thread(model_folder):
    last_reference = [ramet.Session(session_config(model_folder))]
    device = last_reference[0]._session.device
    loop_thread = last_reference[0]._thread._thread
    device._thread.submit(last_reference.clear).result(timeout=60)
    loop_thread.join(60)
    assert not loop_thread.is_alive()


def test_the_public_names_are_imported_only_when_they_are_used():
    program = (
        "import json, sys, ramet; before = 'numpy' in sys.modules; ramet.Example; "
        "print(json.dumps([before, 'torch' in sys.modules]))"
    )
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == [False, False]
    assert all(getattr(ramet, name) for name in ramet.__all__)
