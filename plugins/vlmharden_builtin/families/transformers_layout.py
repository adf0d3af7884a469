"""What the families that transformers itself loads have in common."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from vlmharden import (
    PROCESSOR_FILES,
    TOKENIZER_FILES,
    BlankText,
    Checkpoint,
    Family,
    Head,
    ImageTower,
    TextTower,
    Tokens,
    Weights,
    load_image_processor,
    load_tokenizer,
    loading_transformers,
    parse_json,
    read_side_files,
    read_weights,
    token_texts,
    tokenize_texts,
)
from vlmharden_builtin.families import renaming, stock


class TransformersFamily(Family):
    model_classes: ClassVar[Mapping[str, str]]
    """The stock class for each `model_type` in config.json."""
    text_arguments: ClassVar[str]
    """What the stock processor must be told, for the model card's example."""
    n_patches: Callable[[Tensor], int] | None = None
    """As in `ImageTower`."""
    revision: ClassVar[int] = 1
    """Raised whenever the family computes features in a new way, so that cached ones are not reused."""

    @abstractmethod
    def split_image_side(self, model: Any) -> tuple[nn.Module, Head]:
        """The backbone and the head."""

    @abstractmethod
    def split_text_side(self, model: Any, pad_id: int) -> tuple[nn.Module, Head]:
        """The backbone and the head."""

    def token_limit(self, model: Any, tokenizer: Any) -> int:
        return int(model.config.text_config.max_position_embeddings)

    def normalise(self, text: str) -> str:
        return text

    def backbone_input(self, processed: Any) -> Tensor:
        """From what the stock processor makes of one image."""
        pixels: Tensor = processed["pixel_values"][0]
        return pixels

    def recognises(self, folder: Path) -> bool:
        return stock.read_config(folder).get("model_type") in self.model_classes and not stock.is_open_clip(
            folder
        )

    def load(self, folder: Path) -> Checkpoint:
        files = read_side_files(folder, ["config.json", *TOKENIZER_FILES, *PROCESSOR_FILES])
        candidates = ["model.safetensors", "pytorch_model.bin"]
        return self.assemble(files, read_weights(folder, candidates, ships_as="model.safetensors"))

    def blank_text(self, checkpoint: Checkpoint, *, width: int, layers: int) -> BlankText:
        config = parse_json("config.json", checkpoint.files["config.json"])
        old = checkpoint.text.head
        config["text_config"] = {
            **(config.get("text_config") or {}),
            **(config.pop("text_config_dict", None) or {}),
            "hidden_size": width,
            "intermediate_size": 2 * width,
            "num_hidden_layers": layers,
            "num_attention_heads": 4,
            "projection_size": old.projection.out_features,
        }
        files = {**checkpoint.files, "config.json": json.dumps(config, indent=2).encode()}
        with loading_transformers("model") as transformers:
            model_class = getattr(transformers, self.model_classes[config["model_type"]])
            model = model_class(model_class.config_class.from_dict(json.loads(files["config.json"])))
        # The parameters themselves, which a move to another device does not leave behind.
        fresh = {k: v for k, v in model.state_dict(keep_vars=True).items() if k.startswith("text_")}
        tokenizer = load_tokenizer(files, model.config.text_config.vocab_size)

        def install() -> Checkpoint:
            names = [name for name in checkpoint.weights.tensors if name.startswith("text_")]
            new = {name: tensor.data for name, tensor in fresh.items()}
            return self.assemble(files, renaming.with_text_replaced(checkpoint.weights, names, new, old))

        return BlankText(*self.split_text_side(model, tokenizer.pad_token_id or 0), install)

    def assemble(self, files: Mapping[str, bytes], weights: Weights) -> Checkpoint:
        config = parse_json("config.json", files["config.json"])
        class_name = self.model_classes[config["model_type"]]
        model, weights = stock.load_model(class_name, config, weights)
        tokenizer = load_tokenizer(files, model.config.text_config.vocab_size)
        process = load_image_processor(files)
        limit = self.token_limit(model, tokenizer)
        image_backbone, image_head = self.split_image_side(model)
        text_backbone, text_head = self.split_text_side(model, tokenizer.pad_token_id or 0)

        def tokenize(texts: Sequence[str]) -> list[Tokens]:
            return tokenize_texts(tokenizer, [self.normalise(text) for text in texts], limit)

        def digest(side: str, head: Head, preparation: Sequence[str]) -> str:
            tensors = {name for name in weights.tensors if name.startswith(f"{side}_model.")}
            return weights.digest(
                tensors - set(head.stored_tensors()),
                class_name,
                self.revision,
                version("transformers"),
                {key: value for key, value in config.items() if key.startswith(f"{side}_config")},
                {name: files[name].hex() for name in preparation if name in files},
            )

        return Checkpoint(
            family=self,
            image=ImageTower(
                backbone=image_backbone,
                head=image_head,
                digest=digest("vision", image_head, PROCESSOR_FILES),
                prepare=lambda image: self.backbone_input(process(image)),
                n_patches=self.n_patches,
            ),
            text=TextTower(
                backbone=text_backbone,
                head=text_head,
                digest=digest("text", text_head, TOKENIZER_FILES),
                tokenize=tokenize,
                vocabulary=partial(token_texts, tokenizer),
            ),
            weights=weights,
            files=files,
            logit_scale=float(model.logit_scale.exp()),
            library="transformers",
            loading_code=(
                f"from transformers import AutoProcessor, {class_name}\n\n"
                f"model = {class_name}.from_pretrained(source)\n"
                "processor = AutoProcessor.from_pretrained(source)\n"
                f"# Call the processor with {self.text_arguments}, truncation=True, max_length={limit}."
            ),
        )
