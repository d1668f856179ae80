"""Decides whether the exception that ended a rollout is the model's fault (a miss) or the environment's (an error).

Agent SDKs raise an exception when a reply was cut off, was a refusal, did not parse, or never came to an answer. The
model caused that, so the episode gets the lowest reward and is trained on. An episode that ends in any other exception
has no reward. The SDKs are not imported here: their exception classes are recognised by name.
"""

import traceback
from collections.abc import Iterator
from types import FrameType

from ramet.errors import UserError

CONTEXT_OVERFLOW = "ContextOverflow"
"""The cause of a miss in which the conversation outgrew `seq_len`."""

CUT_OFF_CAUSES = {
    CONTEXT_OVERFLOW,
    "LengthFinishReasonError",
    "ContentFilterFinishReasonError",
    "IncompleteOutputException",
    "OutputTokenLimitExceeded",
}
"""The causes that can be the policy's fault only if one of the policy's replies was really cut off."""

_MISS_EXCEPTIONS = {
    "openai": {"LengthFinishReasonError", "ContentFilterFinishReasonError"},
    "agents": {"ModelBehaviorError", "ModelRefusalError", "MaxTurnsExceeded"},
    "pydantic_ai": {"OutputTokenLimitExceeded", "UnexpectedModelBehavior", "UsageLimitExceeded"},
    "instructor": {"IncompleteOutputException", "ResponseParsingError", "ValidationError", "AsyncValidationError"},
    "langchain": {"StructuredOutputError", "ModelCallLimitExceededError", "ToolCallLimitExceededError"},
    "langchain_core": {"OutputParserException", "ModelRefusalError"},
    "langchain_openai": {"OpenAIRefusalError"},
    "langgraph": {"GraphRecursionError"},
    "litellm": {"JSONSchemaValidationError"},
    "dspy": {"AdapterParseError"},
    "smolagents": {"AgentParsingError", "AgentMaxStepsError"},
}
"""The exception classes that mean a miss, by the package that defines them. Their subclasses count too."""

_PARSE_ERRORS = {"ValidationError", "JSONDecodeError"}
_REPLY_PARSERS = ("openai.lib._parsing.", "anthropic.lib._parse.", "langchain_core.output_parsers.", "instructor.")
"""The SDK modules in which one of `_PARSE_ERRORS` is a miss. In the user's own code, it is an error."""

_API_CLIENT_MODULES = ("openai._base_client", "anthropic._base_client")


def cause_of_miss(error: BaseException, secret: str) -> str | None:
    """Return the name by which to count `error` as a miss, or None if it is not a miss.

    `secret` is the prefix of the episode's API keys. A client with any other key was talking to another model, such as
    a hosted judge, whose bad reply is not the policy's fault.
    """
    cause = None
    for exception in _exception_chain(error):
        if any(_is_client_of_another_model(frame, secret) for frame in _frames(exception)):
            return None
        if isinstance(exception, BaseExceptionGroup):
            member_causes = [cause_of_miss(member, secret) for member in exception.exceptions]
            if cause is None and all(member_causes):
                cause = member_causes[0]
            return cause
        direct_cause = _direct_cause(exception)
        if direct_cause:
            cause = cause or direct_cause
        elif isinstance(exception, OSError | UserError) or hasattr(exception, "status_code"):
            break  # A call failed, so it does not matter which miss the rollout was trying to recover from.
    return cause


def _exception_chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the exception and then those that it wraps, following the links that a traceback would show."""
    seen = set()
    exception: BaseException | None = error
    while exception is not None and id(exception) not in seen:
        seen.add(id(exception))
        yield exception
        exception = exception.__cause__ if exception.__suppress_context__ else exception.__context__


def _direct_cause(error: BaseException) -> str | None:
    """Return the name of the miss that this exception stands for, without looking at the exceptions that it wraps."""
    if "context_length_exceeded" in str(getattr(error, "body", "")):  # This is the error code that the gateway sends.
        return CONTEXT_OVERFLOW
    for base in type(error).__mro__:
        package = base.__module__.partition(".")[0]
        if base.__name__ in _MISS_EXCEPTIONS.get(package, ()):
            return base.__name__
    name = type(error).__name__
    if name in _PARSE_ERRORS and any(_module_name(frame).startswith(_REPLY_PARSERS) for frame in _frames(error)):
        return name
    return None


def _is_client_of_another_model(frame: FrameType, secret: str) -> bool:
    """Tell whether the frame is a method of an API client whose key is not one of the episode's."""
    if _module_name(frame) not in _API_CLIENT_MODULES:
        return False
    api_key = getattr(frame.f_locals.get("self"), "api_key", None)
    return isinstance(api_key, str) and not api_key.startswith(secret)


def _frames(error: BaseException) -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_tb(error.__traceback__))


def _module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")
