"""Puts the fields of a row together as one conversation.

A row's images: those that its messages name, and those of its `images` column.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ramet.data.column_names import strings_in
from ramet.data.messages import as_text, canonical_messages, holds_messages, with_system_prompt
from ramet.data.rows import Rows
from ramet.data.tools import are_listed_in, canonical_tools
from ramet.data.values import BadRow, parse_cell, short_json
from ramet.files.images import image_part, image_sources, is_data_url, is_image_part, is_web_url, plain_source
from ramet.rollouts import Message

_SHORTEST_COPY = 20
"""An input with fewer characters may be inside its prompt by chance."""


class ConversationBuilder:
    """Its methods take a row's `fields`: the values that the row has, by our names for them."""

    def __init__(self, rows: Rows, columns: dict[str, list[str]], detect: bool, ignored: Collection[str]) -> None:
        """`columns` says where each field comes from. `ignored` holds the normalized keys to take out of messages."""
        self._rows = rows
        self._columns = columns
        self._detect = detect
        self._ignored = ignored

    def label(self, name: str) -> str:
        """Name a field as an error message does."""
        return f"the column {self._columns[name][0]!r}"

    def messages(self, shape: tuple[str, ...], fields: dict[str, Any]) -> list[Message]:
        messages = self._with_system(self._conversation(shape, fields), fields.get("system"))
        if "reasoning" in fields:
            if messages[-1]["role"] != "assistant" or "reasoning_content" in messages[-1]:
                raise BadRow(f"{self.label('reasoning')} needs a last message of the assistant that has no reasoning.")
            messages[-1]["reasoning_content"] = as_text(fields["reasoning"], self.label("reasoning"))
        lacks_images = self._detect and self._columns["images"] and not fields.get("images")
        if lacks_images and any(LLAVA_MARK in _text_of(message) for message in messages if message["role"] == "user"):
            raise BadRow(f"a message has {LLAVA_MARK}, but {self.label('images')} is empty in this row.")
        return place_images(messages, fields.get("images"), self._rows.folder)

    def _conversation(self, shape: tuple[str, ...], fields: dict[str, Any]) -> list[Message]:
        if shape == ("messages",):
            return self._with_input(self._canonical(fields, "messages"), fields)
        if shape == ("prompt", "completion"):
            return self._prompt_and_completion(fields)
        task = [as_text(fields[name], self.label(name)) for name in ("instruction", "input") if name in fields]
        question = {"role": "user", "content": "\n\n".join(text for text in task if text.strip())}
        return [*self._history(fields), question, *self._answer(fields, "output")]

    def _prompt_and_completion(self, fields: dict[str, Any]) -> list[Message]:
        if self._holds_messages(fields["prompt"]):
            prompt = self._canonical(fields, "prompt")
        else:
            prompt = [{"role": "user", "content": as_text(fields["prompt"], self.label("prompt"))}]
        completion = self._answer(fields, "completion")
        if not self._detect:
            return prompt + completion
        # In preference data, the chosen side is often the whole conversation, with the prompt once more.
        start = int(completion[0]["role"] == "system" and prompt[0]["role"] != "system")
        repeated = completion[start : start + len(prompt)]
        if [(one["role"], one["content"]) for one in repeated] == [(one["role"], one["content"]) for one in prompt]:
            prompt = completion[: start + len(prompt)]
            completion = completion[len(prompt) :]
        # As in TRL, the assistant's turns inside a prompt are context, unless they are marked as trained.
        prompt = [{"train": False} | one if one["role"] == "assistant" else one for one in prompt]
        return self._history(fields) + self._with_input(prompt, fields) + completion

    def _answer(self, fields: dict[str, Any], name: str) -> list[Message]:
        value = fields[name]
        if self._holds_messages(value):
            messages = self._canonical(fields, name)
            # A model may be asked, in plain words, to write a chat in JSON. That answer opens with another role.
            is_string = isinstance(value, str) and not self._rows.all_strings
            if not is_string or messages[0]["role"] == "assistant" or self._holds_messages(fields.get("prompt")):
                return messages
        return [{"role": "assistant", "content": as_text(value, self.label(name))}]

    def _holds_messages(self, value: Any) -> bool:
        if isinstance(value, str) and not (self._detect or self._rows.all_strings):
            return False
        return holds_messages(value, self._rows.all_strings)

    def _canonical(self, fields: dict[str, Any], name: str) -> list[Message]:
        return canonical_messages(fields[name], self._columns[name][0], self._ignored if self._detect else None)

    def _with_input(self, messages: list[Message], fields: dict[str, Any]) -> list[Message]:
        """Add the input to the user's message after a blank line, unless it is there already."""
        if "input" not in fields:
            return messages
        text = as_text(fields["input"], self.label("input"))
        questions = [message for message in messages if message["role"] == "user"]
        asked = "\n".join(map(_text_of, questions)).strip()
        bare = text.strip()
        if not bare or bare == asked or (len(bare) >= _SHORTEST_COPY and bare in asked):
            return messages
        if len(questions) != 1 or not isinstance(questions[0]["content"], str):
            raise BadRow(
                f"{self.label('input')} can only be added to a single text of the user. Write it into the messages, "
                f"or set ignore = {short_json(self._columns['input'])} under [data.columns]."
            )
        joined = f"{questions[0]['content']}\n\n{text}" if asked else text
        return [message | {"content": joined} if message is questions[0] else message for message in messages]

    def _history(self, fields: dict[str, Any]) -> list[Message]:
        """Read the earlier turns, which are [question, answer] pairs in Alpaca's form, or else messages."""
        if not fields.get("history"):
            return []
        label = self.label("history")
        pairs = parse_cell(fields["history"], label)
        if isinstance(pairs, list) and pairs and isinstance(pairs[0], dict):
            return self._canonical(fields, "history")
        if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise BadRow(f"{label} must be a list of [question, answer] pairs, but is {short_json(pairs)}.")
        return [
            {"role": role, "content": as_text(text, label)}
            for pair in pairs
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]

    def tools(self, value: Any, messages: list[Message]) -> list[dict[str, Any]] | None:
        try:
            tools = canonical_tools(value)
        except BadRow as error:
            ignoring = f"set ignore = {short_json(self._columns['tools'])} under [data.columns]"
            raise BadRow(f"{error} If {self.label('tools')} holds no tools, {ignoring}.") from None
        if self._detect and tools and messages[0]["role"] == "system" and are_listed_in(tools, _text_of(messages[0])):
            return None  # The template would list them a second time.
        return tools or None

    def _with_system(self, messages: list[Message], system: Any) -> list[Message]:
        if system in (None, ""):
            return messages
        label = self.label("system")
        return with_system_prompt(messages, as_text(system, label), label)


def _text_of(message: Message) -> str:
    return "".join(strings_in(message["content"]))


IMAGE_COLUMNS = "images", "image"
LLAVA_MARK = "<image>"


def place_images(messages: list[Message], column: Any, folder: Path | None) -> list[Message]:
    """The column's go where a part or `<image>` marks a place, or else before the first user's text."""
    if isinstance(column, str) and column.lstrip().startswith("["):
        column = parse_cell(column, "the images")
    given = column if isinstance(column, list) else [] if column is None else [column]
    if given and None not in image_sources(messages):
        messages = _marked(messages, len(given))
    if (places := image_sources(messages).count(None)) != len(given):
        raise BadRow(f"the messages have {places} place(s) for an image, and the row has {len(given)} image(s).")
    waiting = map(plain_source, given)

    def filled(part: dict[str, Any]) -> dict[str, Any]:
        source = part["image_url"]["url"]
        if source is not None:
            return image_part(_located(source, folder))
        try:
            return image_part(_located(next(waiting), folder))
        except BadRow as error:
            raise BadRow(f"{error} If the column holds no images, set columns.images = false.") from None

    return [
        message | {"content": [filled(part) if is_image_part(part) else part for part in message["content"]]}
        if isinstance(message["content"], list)
        else message
        for message in messages
    ]


def _marked(messages: list[Message], count: int) -> list[Message]:
    texts = [one for one in messages if one["role"] != "assistant" and isinstance(one["content"], str)]
    spelled = [one for one in texts if LLAVA_MARK in one["content"]]
    first = next((one for one in texts if one["role"] == "user"), None)

    def with_places(message: Message, text: str) -> Message:
        parts = [
            part for piece in text.split(LLAVA_MARK) for part in (image_part(None), {"type": "text", "text": piece})
        ]
        return message | {"content": [part for part in parts[1:] if part.get("text") != ""]}

    if spelled:
        return [with_places(one, one["content"]) if one in spelled else one for one in messages]
    return [with_places(one, LLAVA_MARK * count + one["content"]) if one is first else one for one in messages]


def _located(source: Any, folder: Path | None) -> Any:
    if isinstance(source, bytes) or is_data_url(source) or is_web_url(source) or hasattr(source, "getbands"):
        return source
    if not isinstance(source, str) or len(source) > 1024:
        raise BadRow(f"an image must be a path, a URL, a data URL or bytes, but is {short_json(source)}.")
    if folder is None:
        raise BadRow(
            f"a dataset on the hub may not name a file of this machine, and its image is {short_json(source)}."
        )
    if not (file := folder / Path(source).expanduser()).is_file():
        raise BadRow(f"the image {file} does not exist. A path is relative to the data's folder.")
    return file
