"""Assembles the fields of a row into one conversation.

`shapes.ExampleReader` picks a row's *fields*, such as `prompt`, `system` or `images`, out of its columns.
`ConversationBuilder` puts them in order as canonical messages. `place_images` inserts a row's images into its messages,
and the `dataset` environment uses it too.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ramet.data.column_names import strings_in
from ramet.data.messages import as_text, canonical_messages, holds_messages, with_system_prompt
from ramet.data.rows import Rows
from ramet.data.tools import are_listed_in, canonical_tools
from ramet.data.values import BadRow, parse_cell, short_json
from ramet.files.images import (
    image_part,
    image_sources,
    is_data_url,
    is_image_part,
    is_pil_image,
    is_web_url,
    unwrap_source,
)
from ramet.rollouts import Message

Shape = tuple[str, ...]
"""A shape is a way to lay out an example in a row. It is written as the fields that such a row must have."""
MESSAGES_SHAPE: Shape = ("messages",)
COMPLETION_SHAPE: Shape = ("prompt", "completion")
ALPACA_SHAPE: Shape = ("instruction", "output")
TEXT_SHAPE: Shape = ("text",)

IMAGE_COLUMNS = ("images", "image")
_IMAGE_TAG = "<image>"
"""In LLaVA's format, this text marks where an image goes."""
_MAX_PATH_LENGTH = 1024
_MIN_COPY_LENGTH = 20
"""An input with fewer characters than this may appear inside its prompt by chance."""


class ConversationBuilder:
    """Builds the conversations of one table. Its methods take a row's `fields`, which map field names to cells."""

    def __init__(self, rows: Rows, columns: dict[str, list[str]], detect: bool, ignored: Collection[str]) -> None:
        """`columns` maps each field to the columns that may hold it.

        `detect` is the `columns.detect` setting, and `ignored` are the keys to drop from messages, in snake case.
        """
        self._rows = rows
        self._columns = columns
        self._detect = detect
        self._ignored = ignored

    def label(self, field: str) -> str:
        """Return how an error message refers to a field, as in "the column 'question'"."""
        return f"the column {self._columns[field][0]!r}"

    def messages(self, shape: Shape, fields: dict[str, Any]) -> list[Message]:
        """Return the row's whole conversation, with its system prompt, reasoning and images."""
        if shape == MESSAGES_SHAPE:
            messages = self._with_input(self._read_messages(fields, "messages"), fields)
        elif shape == COMPLETION_SHAPE:
            messages = self._prompt_and_completion(fields)
        else:
            messages = self._alpaca(fields)

        if fields.get("system") not in (None, ""):
            messages = with_system_prompt(messages, self._read_text(fields, "system"), self.label("system"))
        if "reasoning" in fields:
            if messages[-1]["role"] != "assistant" or "reasoning_content" in messages[-1]:
                raise BadRow(f"{self.label('reasoning')} needs a last message of the assistant that has no reasoning.")
            messages[-1]["reasoning_content"] = self._read_text(fields, "reasoning")
        lacks_images = self._detect and self._columns["images"] and not fields.get("images")
        if lacks_images and any(_IMAGE_TAG in _text_of(message) for message in messages if message["role"] == "user"):
            raise BadRow(f"a message has {_IMAGE_TAG}, but {self.label('images')} is empty in this row.")
        return place_images(messages, fields.get("images"), self._rows.folder)

    def tools(self, cell: Any, messages: list[Message]) -> list[dict[str, Any]] | None:
        """Return the tools in `cell` for the chat template to list, or None if it is to list none."""
        try:
            tools = canonical_tools(cell)
        except BadRow as error:
            advice = f"set ignore = {short_json(self._columns['tools'])} under [data.columns]"
            raise BadRow(f"{error} If {self.label('tools')} holds no tools, {advice}.") from None
        if not tools:
            return None
        if self._detect and messages[0]["role"] == "system" and are_listed_in(tools, _text_of(messages[0])):
            return None  # The template would list them a second time.
        return tools

    def _alpaca(self, fields: dict[str, Any]) -> list[Message]:
        texts = [self._read_text(fields, field) for field in ("instruction", "input") if field in fields]
        question = {"role": "user", "content": "\n\n".join(text for text in texts if text.strip())}
        return [*self._history(fields), question, *self._answer(fields, "output")]

    def _prompt_and_completion(self, fields: dict[str, Any]) -> list[Message]:
        if self._holds_messages(fields["prompt"]):
            prompt = self._read_messages(fields, "prompt")
        else:
            prompt = [{"role": "user", "content": self._read_text(fields, "prompt")}]
        completion = self._answer(fields, "completion")
        if not self._detect:
            return prompt + completion

        # In preference data, the chosen side is often the whole conversation, which repeats the prompt.
        adds_system_prompt = completion[0]["role"] == "system" and prompt[0]["role"] != "system"
        start = 1 if adds_system_prompt else 0
        end = start + len(prompt)
        if _roles_and_contents(completion[start:end]) == _roles_and_contents(prompt):
            prompt = completion[:end]
            completion = completion[end:]
        # As in TRL, the assistant's turns inside a prompt are context, unless they are marked as trained.
        prompt = [{"train": False} | message if message["role"] == "assistant" else message for message in prompt]
        return self._history(fields) + self._with_input(prompt, fields) + completion

    def _answer(self, fields: dict[str, Any], field: str) -> list[Message]:
        """Return a completion or an Alpaca output as messages."""
        cell = fields[field]
        if self._holds_messages(cell):
            messages = self._read_messages(fields, field)
            # A plain prompt may ask the model to write a chat in JSON. That answer is a text, and it is recognized by
            # opening with another role than the assistant.
            may_be_text = isinstance(cell, str) and not self._rows.all_strings
            if not may_be_text or messages[0]["role"] == "assistant" or self._holds_messages(fields.get("prompt")):
                return messages
        return [{"role": "assistant", "content": self._read_text(fields, field)}]

    def _with_input(self, messages: list[Message], fields: dict[str, Any]) -> list[Message]:
        """Add the `input` field to the user's message after a blank line, unless it is there already."""
        if "input" not in fields:
            return messages
        text = self._read_text(fields, "input")
        stripped = text.strip()
        user_messages = [message for message in messages if message["role"] == "user"]
        user_text = "\n".join(map(_text_of, user_messages)).strip()
        is_copy = stripped == user_text or (len(stripped) >= _MIN_COPY_LENGTH and stripped in user_text)
        if not stripped or is_copy:
            return messages
        if len(user_messages) != 1 or not isinstance(user_messages[0]["content"], str):
            raise BadRow(
                f"{self.label('input')} can only be added to a single text of the user. Write it into the messages, "
                f"or set ignore = {short_json(self._columns['input'])} under [data.columns]."
            )
        [question] = user_messages
        content = f"{question['content']}\n\n{text}" if user_text else text
        return [message | {"content": content} if message is question else message for message in messages]

    def _history(self, fields: dict[str, Any]) -> list[Message]:
        """Return the earlier turns, which are given as messages or as Alpaca's [question, answer] pairs."""
        if not fields.get("history"):
            return []
        label = self.label("history")
        turns = parse_cell(fields["history"], label)
        if isinstance(turns, list) and turns and isinstance(turns[0], dict):
            return self._read_messages(fields, "history")
        if not isinstance(turns, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
            raise BadRow(f"{label} must be a list of [question, answer] pairs, but is {short_json(turns)}.")
        messages: list[Message] = []
        for question, answer in turns:
            messages.append({"role": "user", "content": as_text(question, label)})
            messages.append({"role": "assistant", "content": as_text(answer, label)})
        return messages

    def _holds_messages(self, cell: Any) -> bool:
        strings_may_be_json = self._detect or self._rows.all_strings
        if isinstance(cell, str) and not strings_may_be_json:
            return False
        return holds_messages(cell, self._rows.all_strings)

    def _read_messages(self, fields: dict[str, Any], field: str) -> list[Message]:
        return canonical_messages(fields[field], self._columns[field][0], self._ignored if self._detect else None)

    def _read_text(self, fields: dict[str, Any], field: str) -> str:
        return as_text(fields[field], self.label(field))


def _text_of(message: Message) -> str:
    return "".join(strings_in(message["content"]))


def _roles_and_contents(messages: list[Message]) -> list[tuple[str, Any]]:
    return [(message["role"], message["content"]) for message in messages]


def place_images(messages: list[Message], cell: Any, folder: Path | None) -> list[Message]:
    """Return canonical `messages` with the images of the row's image `cell` inserted, and all paths resolved.

    The images go where a part without a source, or else the text `<image>`, marks a place. With neither, they go before
    the first text of the user. A path is relative to `folder`, which is None for a dataset on the hub.
    """
    images = _images_in_cell(cell)
    if images and None not in image_sources(messages):
        messages = _with_placeholders(messages, len(images))
    placeholders = image_sources(messages).count(None)
    if placeholders != len(images):
        raise BadRow(f"the messages have {placeholders} place(s) for an image, and the row has {len(images)} image(s).")
    unplaced = map(unwrap_source, images)

    def resolve(part: dict[str, Any]) -> dict[str, Any]:
        if not is_image_part(part):
            return part
        source = part["image_url"]["url"]
        if source is not None:
            return image_part(_resolve_source(source, folder))
        try:
            return image_part(_resolve_source(next(unplaced), folder))
        except BadRow as error:
            raise BadRow(f"{error} If the column holds no images, set columns.images = false.") from None

    resolved = []
    for message in messages:
        if isinstance(message["content"], list):
            message = message | {"content": [resolve(part) for part in message["content"]]}
        resolved.append(message)
    return resolved


def _images_in_cell(cell: Any) -> list[Any]:
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        cell = parse_cell(cell, "the images")
    if cell is None:
        return []
    return cell if isinstance(cell, list) else [cell]


def _with_placeholders(messages: list[Message], count: int) -> list[Message]:
    """Turn each `<image>` into a placeholder part. Without any, put `count` of them before the first user text."""
    texts = [message for message in messages if message["role"] != "assistant" and isinstance(message["content"], str)]
    targets = [message for message in texts if _IMAGE_TAG in message["content"]]
    added_tags = ""
    if not targets:
        targets = [message for message in texts if message["role"] == "user"][:1]
        added_tags = _IMAGE_TAG * count

    result = []
    for message in messages:
        if any(message is target for target in targets):
            message = message | {"content": _split_at_image_tags(added_tags + message["content"])}
        result.append(message)
    return result


def _split_at_image_tags(text: str) -> list[dict[str, Any]]:
    parts = []
    for index, piece in enumerate(text.split(_IMAGE_TAG)):
        if index > 0:
            parts.append(image_part(None))
        if piece:
            parts.append({"type": "text", "text": piece})
    return parts


def _resolve_source(source: Any, folder: Path | None) -> Any:
    """Return a path as the existing file that it names, and any other kind of image unchanged."""
    if isinstance(source, bytes) or is_data_url(source) or is_web_url(source) or is_pil_image(source):
        return source
    if not isinstance(source, str) or len(source) > _MAX_PATH_LENGTH:
        raise BadRow(f"an image must be a path, a URL, a data URL or bytes, but is {short_json(source)}.")
    if folder is None:
        raise BadRow(
            f"a dataset on the hub may not name a file of this machine, and its image is {short_json(source)}."
        )
    file = folder / Path(source).expanduser()
    if not file.is_file():
        raise BadRow(f"the image {file} does not exist. A path is relative to the data's folder.")
    return file
