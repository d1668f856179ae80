"""`ramet sft`: putting the parts together."""

from contextlib import AsyncExitStack, aclosing

from ramet.data.config import DataConfig
from ramet.data.examples import Examples, open_examples
from ramet.launch.cast import Cast
from ramet.launch.config import SFTConfig
from ramet.launch.loop import Measurement, TrainingLoop
from ramet.launch.preflight import check_deployment, check_layout, check_models, check_sources, is_on_the_hub
from ramet.launch.stopping import Stop
from ramet.monitor.checkpoint_files import latest_checkpoint
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.evaluate import Evaluator, eval_sources
from ramet.orchestrate.source import started
from ramet.orchestrate.supervised import Feed, Supervised, Validation

FAKE_VOCABULARY = 256
"""Every tokenizer has this many tokens, and which ones a step runs makes no difference to its cost."""


def check(config: SFTConfig, offline: bool, thorough: bool) -> list[str]:
    skipped = check_deployment(config)
    if thorough:
        skipped += check_sources(lambda logs: eval_sources(config.eval, config.seed, logs), offline)
        for data in [config.data, config.val.data] if config.val else [config.data]:
            if offline and data.name and is_on_the_hub(data.name):
                skipped.append(f"the rows of {data.name}, which is on the hub")
            else:
                _checked_examples(data, config.seed)
    skipped += check_models([config.model.name, *config.local_frozen_models], config.data.seq_len, offline)
    return skipped + check_layout(config)


async def main(config: SFTConfig, monitor: Monitor, stop: Stop) -> None:
    from ramet.launch.deploy import deploy  # brings in torch, which a dry run does without

    run = monitor.run
    checkpoint, state = latest_checkpoint(run.path)
    monitor.doing("reading the data")
    examples = _checked_examples(config.data, config.seed)
    val_examples = config.val and _checked_examples(config.val.data, config.seed)
    held_out = eval_sources(config.eval, config.seed, run.log_stem)
    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(started(held_out)))
        model, sampler = await deploy(config, checkpoint, stack, monitor, stop)
        monitor.use_vocabulary(model.renderer.decode)
        feed = Feed(config.data, examples, model.renderer)
        if config.data.type != "fake":
            monitor.console.row(*feed.preview())

        objective = Supervised(feed, config.max_steps, config.epoch_limit, model)
        await stack.enter_async_context(aclosing(objective))
        measurements: list[Measurement] = []
        if config.val and val_examples:
            val_feed = Feed(config.val.data, val_examples, model.renderer)
            measurements.append(Validation(val_feed, config.val.interval, model, monitor))
        if config.eval and sampler:
            cast = Cast(config, stack, ConcurrencyConfig(), model.device)
            player = await cast.player(dict.fromkeys(held_out, await cast.policy(model.name, model.renderer, sampler)))
            monitor.watch(player)
            measurements.append(Evaluator(held_out, config.eval.interval, player, monitor, sampler.publish))

        loop = TrainingLoop(config, objective, measurements, model, monitor, stop)
        await loop.restore(state)
        model.plan(objective.total_steps)
        await loop.run()
        rows = objective.rows
        monitor.say(f"Of {rows['read']} rows, seq_len cut {rows['cut']}, and {rows['dropped']} had nothing to train.")
        monitor.doing("exporting")
        await model.export(run.path / "model")
    monitor.summarise(run.path / "model")


def _checked_examples(config: DataConfig, seed: int) -> Examples:
    examples = open_examples(config, seed, vocabulary=FAKE_VOCABULARY)
    examples.check()
    return examples
