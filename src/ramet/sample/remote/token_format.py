"""The JSON of vLLM's `/inference/v1/generate`, from the client's side: it builds bodies, and reads answers.

The route takes and returns token ids, so nothing is ever tokenized twice. `ramet serve` has the same route.

The readers raise `ValueError`, `LookupError` or `TypeError` for a malformed answer, which the client counts as a
failure of the engine. They raise `RunError` if the engine was started without a flag that the run needs.
"""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet import sampling_masks
from ramet.errors import RunError
from ramet.records import Completion, Request
from ramet.sampling_masks import SamplingMask

Json = dict[str, Any]


@dataclass(frozen=True)
class ExtraOutputs:
    """What the trainer needs with a completion, beside its tokens and their log-probabilities."""

    sampling_mask: bool = False
    """Whether the set of tokens that top-p and top-k allowed is needed for each sampled token."""
    routed_blocks: tuple[int, ...] = ()
    """The numbers of the transformer blocks whose choice of experts the trainer will repeat (router replay)."""


def generate_body(request: Request, outputs: ExtraOutputs) -> Json:
    """Return the body for a request. Every parameter is set, so that no default of the server or the model applies."""
    temperature = request.temperature
    top_k = request.top_k or 0
    if outputs.sampling_mask and temperature == 0:
        # A vLLM that returns sampling masks refuses temperature 0. A top-k of 1 is greedy too.
        temperature = 1.0
        top_k = 1
    params = {
        "n": 1,
        "max_tokens": request.max_tokens,
        "min_tokens": 0,
        "temperature": temperature,
        "top_p": request.top_p,
        "top_k": top_k,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "seed": request.seed,
        "stop": request.stop,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,  # Only the request's own stop ids end a reply.
        "detokenize": bool(request.stop),
        "skip_special_tokens": False,
        "logprobs": 0,
    }
    body = {
        "token_ids": request.prompt_ids,
        "sampling_params": params,
        "return_sampling_mask": outputs.sampling_mask and request.return_sampling_mask,
        "return_routed_experts": bool(outputs.routed_blocks),
    }
    if body["return_sampling_mask"]:
        # vLLM ignores this field, and always lists every id.
        body["compact_sampling_mask"] = True
    return body


def read_completion(answer: Json, request: Request, outputs: ExtraOutputs) -> Completion:
    """Return the completion in the answer to a `generate_body`."""
    choice = answer["choices"][0]
    tokens = choice["token_ids"]
    finish_reason = choice["finish_reason"]
    logprobs = [float(entry["logprob"]) for entry in choice["logprobs"]["content"]]
    if finish_reason not in ("stop", "length") or not 0 < len(tokens) == len(logprobs) <= request.max_tokens:
        raise ValueError(f"it ended by {finish_reason}, after {len(tokens)} tokens")
    completion = Completion(tokens, logprobs, _read_versions(choice), finish_reason)
    is_truncated = request.top_p < 1 or request.top_k
    if outputs.sampling_mask and request.return_sampling_mask and is_truncated:
        completion.sampling_mask = _read_sampling_masks(choice, tokens)
    if outputs.routed_blocks:
        # The last sampled token never runs through the model, so it has no experts.
        token_count = len(request.prompt_ids) + len(tokens) - 1
        completion.routes = _read_routes(choice, token_count, outputs.routed_blocks)
    return completion


def _read_versions(choice: Json) -> list[int]:
    """Return the weight versions that sampled the tokens, in order. Weights that no run has labelled count as -1."""
    labels = [span["version"] for span in choice.get("weight_versions") or ()]
    versions = [int(label) if label.isdecimal() else -1 for label in labels]
    return list(dict.fromkeys(versions))


def _read_sampling_masks(choice: Json, tokens: list[int]) -> list[SamplingMask]:
    masks = choice.get("sampling_mask") or ()
    if len(masks) != len(tokens):
        raise RunError(
            "Training with top_p or top_k needs each token's sampling mask, and the engine does not return it. "
            "Start vLLM with --return-sampling-mask, or sample without top_p and top_k."
        )
    return list(map(sampling_masks.from_json, masks, tokens))


def _read_routes(choice: Json, token_count: int, routed_blocks: tuple[int, ...]) -> NDArray[np.int16]:
    """Return the experts of each token, as [tokens, routed blocks, experts per token] in ascending order."""
    if not choice.get("routed_experts"):
        raise RunError(
            "router_replay needs each token's experts, and the engine does not return them. "
            "Start vLLM with --enable-return-routed-experts."
        )
    routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
    if len(routes) != token_count:
        raise ValueError(f"it has experts for {len(routes)} tokens")
    # vLLM has rows for the dense blocks too.
    if routes.shape[1] != len(routed_blocks):
        routes = routes[:, list(routed_blocks)]
    return np.sort(routes.astype(np.int16))


def scoring_body(token_ids: list[int]) -> Json:
    """Return the body that asks for a prompt's log-probabilities. The route insists on sampling one token as well."""
    return {"token_ids": token_ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}}


def read_prompt_logprobs(answer: Json, token_ids: list[int]) -> list[float]:
    """Return the log-probability of every token after the first, from the answer to a `scoring_body`."""
    entries = answer["prompt_logprobs"][1:]
    return [float(entry[str(token)]["logprob"]) for token, entry in zip(token_ids[1:], entries, strict=True)]


def full_context_scoring_body(token_ids: list[int]) -> Json:
    """Return a scoring body for tokens that fill the engine's whole context.

    A prompt must leave room for one sampled token. So the last token is left out, and is scored as a candidate for
    that position instead.
    """
    body = scoring_body(token_ids[:-1])
    # vLLM wants as many ids as `logprobs`, and lists that many tokens, of which the sampled one is the first.
    body["sampling_params"] |= {"temperature": 1.0, "logprobs": 2, "logprob_token_ids": [token_ids[-1]] * 2}
    return body


def read_full_context_logprobs(answer: Json, token_ids: list[int]) -> list[float]:
    """Return the log-probability of every token after the first, from the answer to a `full_context_scoring_body`."""
    sampled = answer["choices"][0]["logprobs"]["content"][0]
    candidates = {entry["token_id"]: entry["logprob"] for entry in [*sampled["top_logprobs"], sampled]}
    return [*read_prompt_logprobs(answer, token_ids[:-1]), float(candidates[token_ids[-1]])]
