"""Tiny random vision-language models, and the Hugging Face reference for a sequence with images."""

import numpy as np
import PIL.Image
import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from ramet.chat.config import RendererConfig
from ramet.files.images import data_url, decode_image, image_part
from ramet.runtime.tokenizer import load_renderer
from tests import families, tiny

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TOKENS = [
    "<image>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    "<row_1_col_1>",
    "<row_1_col_2>",
]
IMAGE = tiny.VOCABULARY
"""The id of the image placeholder token."""
QWEN_TOWER = families.QWEN_TOWER["vision_config"] | {"depth": 2, "patch_size": 4, "num_position_embeddings": 16}
MODELS = {
    "idefics3": ({"model_type": "llama"}, families.SIGLIP | {"image_size": 16, "patch_size": 4}),
    "qwen3_vl": (
        {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}},
        QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": (families.DELTA_NET, QWEN_TOWER),
}


def save(folder, family):
    """Write a tiny model of one of `MODELS` to `folder`, with its tokenizer and its image processor."""
    text, tower = MODELS[family]
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(TOKENS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE.replace("IMAGE", "<image>" if family == "idefics3" else "[<image>]")
    text = tiny.SIZES | text | {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower | {"initializer_range": 0.1})
    config.image_token_id = IMAGE
    config.pad_token_id = None
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    if family == "idefics3":
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4).save_pretrained(folder)
    else:
        size = {"shortest_edge": 64, "longest_edge": 4096}
        transformers.Qwen2VLImageProcessorPil(size=size, patch_size=4, merge_size=2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed, width=24, height=16):
    """Return an image of random pixels."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def user_message(*parts):
    """Return a user message made of the given texts and PIL images."""
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else image_part(data_url(part)) for part in parts
    ]
    return {"role": "user", "content": content}


def renderer(folder):
    return load_renderer(str(folder), folder, RendererConfig(), 256)


def hf_logprobs(hf_model, folder, tokens, images):
    """Return the log-probability of every token after the first, by Hugging Face's own model and image processor."""
    tokens = torch.as_tensor(tokens)
    inputs = {}
    if images:
        pixels = transformers.AutoImageProcessor.from_pretrained(folder)
        inputs = dict(pixels(images=[[decode_image(image.url) for image in images]], return_tensors="pt"))
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (tokens[None] == IMAGE).long()
    logits = hf_model(input_ids=tokens[None], use_cache=False, **inputs).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
