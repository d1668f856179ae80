"""`ramet export`, which writes a checkpoint as a model that plain transformers loads, or as an adapter for peft."""

from pathlib import Path
from typing import get_args

from ramet.checkpoint.folder import STATE_FILE, list_checkpoints, run_of_checkpoint, verified_state
from ramet.cli.arguments import Parser
from ramet.errors import RunError, UserError
from ramet.model import model_files
from ramet.model.adapter import AdapterRecord
from ramet.model.config import ExportConfig
from ramet.runtime.destinations import check_export_destination


def main(arguments: list[str]) -> None:
    options = _parser().parse_intermixed_args(arguments)
    checkpoint = _find_checkpoint(options.source.expanduser())
    state = verified_state(checkpoint)
    if options.adapter and not AdapterRecord.read(checkpoint):
        raise UserError(f"{checkpoint} was trained without LoRA, so it has no adapter. Leave out --adapter.")
    output = options.output.expanduser() if options.output else _default_output(checkpoint, options.adapter)
    try:
        check_export_destination(output)
        from ramet.model.hf import export  # This imports torch, which the checks above do without.

        write = export.export_checkpoint_adapter if options.adapter else export.export_checkpoint
        # A checkpoint of format 1 lacks some of its source's files, and the run's config says where they are.
        format_1_config = state.get("config") if state["format"] == 1 else None
        write(checkpoint, output.resolve(), options.dtype, format_1_config)
    except OSError as error:
        raise RunError(f"{output} could not be written: {error}") from None
    print(f"Exported {checkpoint} to {output}")


def _parser() -> Parser:
    parser = Parser("export", "Write a checkpoint as a model folder.")
    dtype = ExportConfig.model_fields["dtype"]
    add = parser.add_argument
    add("source", type=Path, metavar="SOURCE", help="a checkpoint, or a run directory for its latest checkpoint")
    add("output", type=Path, metavar="OUTPUT", nargs="?", help="a new or empty folder (default: RUN/exports/step_N)")
    add("--adapter", action="store_true", help="write the LoRA adapter in peft's format, not the merged model")
    add("--dtype", choices=get_args(dtype.annotation), default=dtype.default, help="default: %(default)s")
    return parser


def _find_checkpoint(source: Path) -> Path:
    """Return the checkpoint that the user means: the folder itself, or the latest one of a run directory."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Give a checkpoint or a run directory.")
    checkpoints = list_checkpoints(source)
    if checkpoints:
        source = checkpoints[max(checkpoints)]
    elif (source / "run.json").exists():
        final = f" Its final model is in {source / 'model'}." if (source / "model").is_dir() else ""
        raise UserError(f"The run {source} has no checkpoint.{final}")
    elif not (model_files.is_checkpoint(source) or (source / STATE_FILE).exists()):
        hint = " It is a model folder already." if (source / "config.json").exists() else ""
        raise UserError(f"{source} is not a checkpoint or a run directory.{hint}")
    return source


def _default_output(checkpoint: Path, adapter: bool) -> Path:
    checkpoint = checkpoint.resolve()
    run = run_of_checkpoint(checkpoint)
    if run:
        suffix = "-adapter" if adapter else ""
        return run / "exports" / f"{checkpoint.name}{suffix}"
    suffix = "-adapter" if adapter else "-export"
    return checkpoint.with_name(f"{checkpoint.name}{suffix}")
