"""The client's side of vLLM's token route: a request as a body, and an answer as a completion."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np

from ramet import sampling_masks
from ramet.errors import RunError
from ramet.records import Completion, Request

Json = dict[str, Any]


@dataclass(frozen=True)
class ExtraOutputs:
    """What the trainer needs with a completion, beside its tokens and their log-probabilities."""

    sampling_mask: bool = False
    routed_blocks: tuple[int, ...] = ()
    """With router replay, the numbers of the blocks that have experts."""


def generate_body(request: Request, needs: ExtraOutputs) -> Json:
    """Every field is given, so that no default of the server or of the checkpoint applies."""
    # A vLLM that returns kept sets refuses temperature 0. Keeping one token is the same.
    by_top_k = needs.sampling_mask and request.temperature == 0
    params = {
        "n": 1,
        "max_tokens": request.max_tokens,
        "min_tokens": 0,
        "temperature": 1.0 if by_top_k else request.temperature,
        "top_p": request.top_p,
        "top_k": 1 if by_top_k else request.top_k or 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "frequency_penalty": 0.0,
        "presence_penalty": 0.0,
        "seed": request.seed,
        "stop": request.stop,
        "stop_token_ids": sorted(request.stop_ids),
        "ignore_eos": True,  # the stop ids are all that end a reply
        "detokenize": bool(request.stop),
        "skip_special_tokens": False,
        "logprobs": 0,
    }
    body = {
        "token_ids": request.prompt_ids,
        "sampling_params": params,
        "return_sampling_mask": needs.sampling_mask and request.return_sampling_mask,
        "return_routed_experts": bool(needs.routed_blocks),
    }
    if body["return_sampling_mask"]:
        body["compact_sampling_mask"] = True  # vLLM ignores this field, and lists every id
    return body


def read_choice(answer: Json, request: Request, needs: ExtraOutputs) -> Completion:
    """Raises `ValueError`, `LookupError` or `TypeError` for anything but a whole reply."""
    choice = answer["choices"][0]
    tokens, logprobs = choice["token_ids"], [float(entry["logprob"]) for entry in choice["logprobs"]["content"]]
    if choice["finish_reason"] not in ("stop", "length") or not 0 < len(tokens) == len(logprobs) <= request.max_tokens:
        raise ValueError(f"it ended by {choice['finish_reason']}, after {len(tokens)} tokens")
    labels = [span["version"] for span in choice.get("weight_versions") or ()]
    versions = list(dict.fromkeys(int(label) if label.isdecimal() else -1 for label in labels))
    completion = Completion(tokens, logprobs, versions, choice["finish_reason"])
    if needs.sampling_mask and request.return_sampling_mask and (request.top_p < 1 or request.top_k):
        if len(sets := choice.get("sampling_mask") or ()) != len(tokens):
            raise RunError(
                "Training with top_p or top_k needs the sets that were kept, and the engine does not return them. "
                "Start vLLM with --return-sampling-mask, or sample without top_p and top_k."
            )
        completion.sampling_mask = list(map(sampling_masks.from_json, sets, tokens))
    if needs.routed_blocks:
        if not choice.get("routed_experts"):
            raise RunError(
                "router_replay needs each token's experts, and the engine does not return them. "
                "Start vLLM with --enable-return-routed-experts."
            )
        routes = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])), allow_pickle=False)
        if len(routes) != len(request.prompt_ids) + len(tokens) - 1:
            raise ValueError(f"it has experts for {len(routes)} tokens")
        if routes.shape[1] != len(needs.routed_blocks):  # vLLM has rows for dense blocks too
            routes = routes[:, list(needs.routed_blocks)]
        completion.routes = np.sort(routes.astype(np.int16))
    return completion


def scoring_body(token_ids: list[int]) -> Json:
    return {"token_ids": token_ids, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}}


def full_context_scoring_body(token_ids: list[int]) -> Json:
    """A prompt must leave room for one more token, so the last token is scored as a candidate for that place."""
    body = scoring_body(token_ids[:-1])
    # vLLM wants as many ids as `logprobs`, and lists that many tokens, of which the sampled one is the first.
    body["sampling_params"] |= {"temperature": 1.0, "logprobs": 2, "logprob_token_ids": [token_ids[-1]] * 2}
    return body


def read_full_context_logprobs(answer: Json, token_ids: list[int]) -> list[float]:
    """Of every token after the first, from the answer to a `full_context_scoring_body`."""
    sampled = answer["choices"][0]["logprobs"]["content"][0]
    candidates = {entry["token_id"]: entry["logprob"] for entry in [*sampled["top_logprobs"], sampled]}
    return [*read_prompt_logprobs(answer, token_ids[:-1]), float(candidates[token_ids[-1]])]


def read_prompt_logprobs(answer: Json, token_ids: list[int]) -> list[float]:
    """Of every token after the first."""
    entries = answer["prompt_logprobs"][1:]
    return [float(entry[str(token)]["logprob"]) for token, entry in zip(token_ids[1:], entries, strict=True)]
