"""What the families that open_clip loads have in common."""

import html
import json
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from vlmharden import (
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    Checkpoint,
    Companion,
    Family,
    ImageTower,
    InputError,
    TextTower,
    Tokens,
    Weights,
    load_tokenizer,
    parse_json,
    read_side_files,
    read_weights,
    token_texts,
    tokenize_texts,
)
from vlmharden_builtin.families import renaming, stock
from vlmharden_builtin.families.open_clip_config import CONFIG, Model, read_config
from vlmharden_builtin.families.open_clip_image import image_preparation, image_side
from vlmharden_builtin.families.renaming import Part

TEXT_CONFIG = "text_encoder_config.json"
# The only name under which open_clip looks for safetensors on the Hub.
_SHIPS_AS = "open_clip_model.safetensors"
_WEIGHTS = (
    _SHIPS_AS,
    *(f"open_clip_pytorch_model.{suffix}" for suffix in ("safetensors", "bin", "pth")),
    "model.safetensors",
    "pytorch_model.bin",
)
_SHARED = ("logit_scale", "logit_bias")
# The vocabulary that open_clip has built in.
_CLIP_TOKENIZER, _CLIP_TOKENS = "openai/clip-vit-base-patch32", 49408


class OpenClipFamily(Family):
    has_bert: ClassVar[bool]
    loading_code: ClassVar[str]
    revision: ClassVar[int] = 1
    """Raised whenever the family computes features in a new way, so that cached ones are not reused."""

    @abstractmethod
    def text_side(self, model: Model, files: Mapping[str, bytes], weights: Weights) -> tuple[Part, int]:
        """And the size of its token table."""

    def recognises(self, folder: Path) -> bool:
        if not stock.is_open_clip(folder):
            return False
        text = read_config((folder / CONFIG).read_bytes()).model_cfg.text_cfg
        return bool(text.hf_model_name) == self.has_bert

    def companions(self, folder: Path) -> Sequence[Companion]:
        text = read_config((folder / CONFIG).read_bytes()).model_cfg.text_cfg
        wanted = []
        if text.hf_model_name and not (folder / TEXT_CONFIG).is_file():
            wanted.append(Companion(text.hf_model_name, {"config.json": TEXT_CONFIG}, ("config.json",)))
        if not any((folder / name).is_file() for name in VOCABULARY_FILES):
            files = {name: name for name in TOKENIZER_FILES}
            wanted.append(Companion(text.hf_tokenizer_name or _CLIP_TOKENIZER, files, VOCABULARY_FILES))
        return wanted

    def load(self, folder: Path) -> Checkpoint:
        return self.load_with(folder, {})

    def load_with(self, folder: Path, fetched: Mapping[str, bytes]) -> Checkpoint:
        files = read_side_files(folder, [CONFIG, TEXT_CONFIG, *TOKENIZER_FILES], fetched)
        # A folder on the trainer's disk gives way to the files that now ship.
        text = read_config((folder / CONFIG).read_bytes()).model_cfg.text_cfg
        for key, shipped in (("hf_model_name", TEXT_CONFIG), ("hf_tokenizer_name", ".")):
            name = getattr(text, key)
            if (
                name
                and name != shipped
                and (not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) or (folder / name).is_dir())
            ):
                files = with_text_config(files, {key: shipped})

        trained = [path.name for path in folder.iterdir() if path.suffix in (".pt", ".pth")]
        weights = read_weights(folder, [*_WEIGHTS, *trained[: len(trained) == 1]], ships_as=_SHIPS_AS)
        return self.assemble(files, weights.without(["text.transformer.embeddings.position_ids"]))

    def with_new_text(
        self, old: Checkpoint, files: Mapping[str, bytes], new: Mapping[str, Tensor]
    ) -> Checkpoint:
        names = [name for name in old.weights.tensors if not name.startswith(("visual.", *_SHARED))]
        return self.assemble(files, renaming.with_text_replaced(old.weights, names, new, old.text.head))

    def assemble(self, files: Mapping[str, bytes], weights: Weights) -> Checkpoint:
        config = read_config(files[CONFIG])
        model = config.model_cfg
        image = image_side(model, weights)
        text, table_size = self.text_side(model, files, weights)
        renaming.refuse_unused(weights.tensors.keys() - _SHARED, image, text)
        tokenizer = self._tokenizer(model, files, table_size)

        def tokenize(texts: Sequence[str]) -> list[Tokens]:
            cleaned = [
                _clean(each) if model.text_cfg.hf_tokenizer_name else _clean(each).lower() for each in texts
            ]
            return tokenize_texts(tokenizer, cleaned, model.text_cfg.context_length)

        recipe = (self.revision, version("transformers"), model.activation)
        preparation = {name: files[name].hex() for name in (TEXT_CONFIG, *TOKENIZER_FILES) if name in files}
        return Checkpoint(
            family=self,
            image=ImageTower(
                backbone=image.backbone,
                head=image.head,
                digest=weights.digest(
                    image.tensors, recipe, model.vision_cfg.model_dump(), config.preprocess_cfg.model_dump()
                ),
                prepare=image_preparation(config),
            ),
            text=TextTower(
                backbone=text.backbone,
                head=text.head,
                digest=weights.digest(
                    text.tensors, recipe, model.text_cfg.model_dump(), preparation, version("ftfy")
                ),
                tokenize=tokenize,
                vocabulary=partial(token_texts, tokenizer),
            ),
            weights=weights,
            files=files,
            logit_scale=renaming.logit_scale(weights),
            library="open_clip",
            loading_code=self.loading_code,
        )

    def _tokenizer(self, model: Model, files: Mapping[str, bytes], table_size: int) -> Any:
        chosen = {name: files[name] for name in TOKENIZER_FILES if name in files}
        if TEXT_CONFIG in files:  # Says which tokenizer it is, where the tokenizer's own config does not.
            chosen["config.json"] = files[TEXT_CONFIG]
        if model.text_cfg.hf_tokenizer_name:
            return load_tokenizer(chosen, table_size)
        tokenizer = load_tokenizer(chosen, table_size, "CLIPTokenizer")
        if len(tokenizer) != _CLIP_TOKENS:
            raise InputError(
                f"{CONFIG} calls for CLIP's vocabulary of {_CLIP_TOKENS} tokens, but the tokenizer has "
                f"{len(tokenizer)}. Remove its files, or name their tokenizer in text_cfg.hf_tokenizer_name."
            )
        return tokenizer


def with_text_config(files: Mapping[str, bytes], values: Mapping[str, Any]) -> dict[str, bytes]:
    config = parse_json(CONFIG, files[CONFIG])
    config["model_cfg"]["text_cfg"] |= values
    return {**files, CONFIG: json.dumps(config, indent=2).encode()}


def _clean(text: str) -> str:
    """As open_clip cleans text before any tokenizer sees it."""
    import ftfy

    return " ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split())
