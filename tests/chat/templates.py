"""Real chat templates, read from the installed trl package, on a small byte-level tokenizer."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from ramet.chat.config import RendererConfig
from ramet.chat.renderer import build_renderer

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
ORIGINALS = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
ASSISTANT = frozenset({"assistant"})
BAR = "\N{FULLWIDTH VERTICAL LINE}"
SPECIAL = re.compile(
    rf"<[|{BAR}][^<>\s'\"]+>|<\w+\|>|<\w+_of_\w+>|</?(?:s|think|tool_call|tool_response|assistant)>|\[/?[A-Z_]{{4,}}\]"
)
# "\n\n" is one token, so a reply that starts with a line break could merge into its prompt.
MERGES = [("Ċ", "Ċ"), ("t", "h"), ("th", "e"), ("Ġ", "the")]


def tokenizer_for(template, eos="<eos>", specials=()):
    """Return a tokenizer that has a template's special tokens. It adds a BOS when asked to, and pads with its EOS."""
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(sorted({"<bos>", eos, *specials, *SPECIAL.findall(template or "")}))
    core.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", core.token_to_id("<bos>"))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token=eos, pad_token=eos, chat_template=template
    )


def source(name):
    """Return the text of one of trl's templates."""
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def renderer_for(name, **options):
    return build_renderer(RendererConfig(**options), tokenizer_for(source(name)), frozenset())


def runs(sequence):
    """Yield, for each run of trained tokens, the ids before it and its own ids."""
    place = 0
    for trained, group in groupby(sequence.trained):
        length = len(list(group))
        if trained:
            yield sequence.token_ids[:place], sequence.token_ids[place : place + length]
        place += length


def supervised(renderer, messages, tools=None, roles=ASSISTANT, **args):
    """Return the trained texts of each sequence."""
    sequences = renderer.training_sequences(messages, tools, roles, args)
    return [[renderer.decode(ids) for _, ids in runs(sequence)] for sequence in sequences]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, reasoning=None, **fields):
    return {
        "role": "assistant",
        "content": content,
        **({"reasoning_content": reasoning} if reasoning else {}),
        **fields,
    }


PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where."}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Degrees.", "parameters": PARAMETERS}}]
CALL = {"type": "function", "id": "call12345", "function": {"name": "forecast", "arguments": {"city": "Oslo"}}}
SYSTEM = {"role": "system", "content": "Speak plainly."}
PLAIN = [user("Hello?"), assistant("Welcome."), user("Leaving?"), assistant("Goodbye.")]
REASONED = [user("Hello?"), assistant("Welcome.", "Greet."), user("Leaving?"), assistant("Goodbye.", "Part.")]
AGENT = [
    SYSTEM,
    user("Is it cold?"),
    assistant("", "Look it up.", tool_calls=[CALL]),
    {"role": "tool", "name": "forecast", "tool_call_id": "call12345", "content": "minus nine"},
    assistant("Very cold.", "Below zero."),
    user("Need a coat?"),
    assistant("Wear one.", "Obviously."),
]
