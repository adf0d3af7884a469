"""open_clip's own layout: its text transformer, beside its ViT or timm's."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from vlmharden import BlankText, Checkpoint, Head, Weights, device_of, pad_tokens
from vlmharden_builtin.families import stock
from vlmharden_builtin.families.open_clip_config import CONFIG, Model, read_config
from vlmharden_builtin.families.open_clip_image import BLOCKS
from vlmharden_builtin.families.open_clip_layout import OpenClipFamily, with_text_config
from vlmharden_builtin.families.renaming import Names, Part, build, filled

_NAMES = [
    (r"embeddings\.position_embedding\.weight", "positional_embedding"),
    (r"embeddings\.", ""),
    ("final_layer_norm", "ln_final"),
    *BLOCKS,
]


class OpenClip(OpenClipFamily):
    """open_clip's own ViT and text transformer."""

    name = "open-clip"
    has_bert = False
    loading_code = f"""import open_clip
{stock.LOCAL_FOLDER}
model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{{folder}}")
tokenizer = open_clip.get_tokenizer(f"local-dir:{{folder}}")
model.eval()"""

    def text_side(self, model: Model, files: Mapping[str, bytes], weights: Weights) -> tuple[Part, int]:
        prefix = _prefix(weights)
        backbone, head = _text_modules(model, prefix, initialise=False)
        tensors = Names(prefix, _NAMES).fill(backbone.encoder, weights)
        return Part(backbone, filled(head, weights), tensors), model.text_cfg.vocab_size

    def blank_text(self, checkpoint: Checkpoint, *, width: int, layers: int) -> BlankText:
        files = with_text_config(
            checkpoint.files, {"width": width, "heads": 4, "layers": layers, "mlp_ratio": 2.0}
        )
        prefix = _prefix(checkpoint.weights)
        backbone, head = _text_modules(read_config(files[CONFIG]).model_cfg, prefix, initialise=True)

        def install() -> Checkpoint:
            tensors = Names(prefix, _NAMES).stored(backbone.encoder) | head.stored_tensors()
            return self.with_new_text(checkpoint, files, tensors)

        return BlankText(backbone, head, install)


def _prefix(weights: Weights) -> str:
    """A model made with `custom_text` keeps its text side in a submodule."""
    return "text." if any(name.startswith("text.") for name in weights.tensors) else ""


def _text_modules(model: Model, prefix: str, *, initialise: bool) -> tuple["_HighestToken", Head]:
    text = model.text_cfg
    settings = {
        "vocab_size": text.vocab_size,
        "max_position_embeddings": text.context_length,
        "hidden_size": text.width,
        "intermediate_size": int(text.width * text.mlp_ratio),
        "num_hidden_layers": text.layers,
        "num_attention_heads": text.heads,
        "hidden_act": model.activation,
    }
    projection = nn.Linear(text.width, model.embed_dim, bias=False)
    head = Head(projection, {}, stored_transposed=f"{prefix}text_projection")
    return _HighestToken(build("CLIPTextModel", settings, initialise=initialise)), head


class _HighestToken(nn.Module):
    """Pools at the highest id, the end token. Attention is causal, so the padding after it has no effect."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, batch: list[list[int]]) -> Tensor:
        ids, _ = pad_tokens(batch, 0, max(map(len, batch)), device_of(self))
        hidden: Tensor = self.encoder(input_ids=ids).last_hidden_state
        return hidden[range(len(ids)), ids.argmax(1)]
