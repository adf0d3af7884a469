"""Writes a small CLIP checkpoint, trained on phantoms, in the Hub's usual layout."""

import io
import re
import string
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import CLIPConfig, CLIPImageProcessorPil, CLIPModel, PreTrainedTokenizerFast

from vlmharden.demo.captions import caption_words
from vlmharden.demo.cases import random_stream, sample_cases
from vlmharden.demo.reports import write_reports
from vlmharden.demo.training import train

DEFAULT_STEPS = 300
"""How often `write_model` calls `on_step`, unless told otherwise."""

_TRAINING_STUDIES = 6000
_IMAGE_SIZE = 32
_WIDTH = 64
_MAX_TOKENS = 77
# CLIP reads an end token of id 2 as "pool at the highest id", so the end token must not come third.
_PAD, _UNKNOWN, _START, _END = _SPECIAL_TOKENS = ("<|pad|>", "<|unk|>", "<|startoftext|>", "<|endoftext|>")

_CARD = """\
---
license: apache-2.0
library_name: transformers
pipeline_tag: zero-shot-image-classification
tags:
- clip
- synthetic
---

# Phantom CLIP

A small synthetic model for `vlmharden demo`. It has seen only drawn phantoms and templated reports,
never a patient's data. It cannot read real radiographs and has no clinical use.
"""


def write_model(
    folder: Path, *, seed: int = 0, steps: int = DEFAULT_STEPS, on_step: Callable[[], None] | None = None
) -> None:
    """Train the model and save it in the folder. With `steps=0` its weights stay random."""
    rng = random_stream("model", seed)
    cases = sample_cases(np.ones(_TRAINING_STUDIES, dtype=np.int64), rng)
    reports = write_reports(cases, rng)
    tokenizer = word_tokenizer([*reports, caption_words()])
    processor = CLIPImageProcessorPil(
        size={"shortest_edge": _IMAGE_SIZE},
        crop_size={"height": _IMAGE_SIZE, "width": _IMAGE_SIZE},
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    with repeatable_torch(seed):
        model = CLIPModel(_config(len(tokenizer)))
        if steps:
            train(model, tokenizer, processor, cases, reports, rng=rng, steps=steps, on_step=on_step)
    with redirect_stderr(io.StringIO()):  # transformers draws a progress bar for one small file.
        for part in (model, tokenizer, processor):
            part.save_pretrained(folder)
    (folder / "README.md").write_text(_CARD, encoding="utf-8")


@contextmanager
def repeatable_torch(seed: int) -> Iterator[None]:
    """Seeded and on one thread, which suits tensors this small. The caller's settings are restored."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def word_tokenizer(texts: list[str]) -> PreTrainedTokenizerFast:
    """A token for each word of the texts. Any other word is spelt out letter by letter."""
    words = set(re.findall("[a-z]+", " ".join(texts).lower()))
    letters = string.ascii_lowercase + string.digits
    pieces = words | {*letters, *string.punctuation} | {f"##{letter}" for letter in letters}
    vocabulary = {token: index for index, token in enumerate([*_SPECIAL_TOKENS, *sorted(pieces)])}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token=_UNKNOWN))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.TemplateProcessing(
        single=f"{_START} $A {_END}", special_tokens=[(token, vocabulary[token]) for token in (_START, _END)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=_PAD,
        unk_token=_UNKNOWN,
        bos_token=_START,
        eos_token=_END,
        model_max_length=_MAX_TOKENS,
        model_input_names=["input_ids", "attention_mask"],
    )


def _config(vocabulary_size: int) -> CLIPConfig:
    tower = {
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "projection_dim": _WIDTH,
        "num_attention_heads": 4,
    }
    text = {
        "num_hidden_layers": 1,
        "vocab_size": vocabulary_size,
        "max_position_embeddings": _MAX_TOKENS,
        "pad_token_id": _SPECIAL_TOKENS.index(_PAD),
        "bos_token_id": _SPECIAL_TOKENS.index(_START),
        "eos_token_id": _SPECIAL_TOKENS.index(_END),
    }
    # Phantoms are all framed alike, so one patch over the whole image learns far sooner than many.
    vision = {"num_hidden_layers": 2, "image_size": _IMAGE_SIZE, "patch_size": _IMAGE_SIZE}
    return CLIPConfig(text_config=tower | text, vision_config=tower | vision, projection_dim=_WIDTH)
