"""BiomedCLIP: open_clip's layout with a BERT, whose configuration lies in a second repository."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from vlmharden import BlankText, Checkpoint, Head, InputError, Weights, parse_json
from vlmharden_builtin.families import bert, stock
from vlmharden_builtin.families.open_clip_config import CONFIG, Model, read_config, unsupported
from vlmharden_builtin.families.open_clip_layout import TEXT_CONFIG, OpenClipFamily
from vlmharden_builtin.families.renaming import Names, Part, build, filled

_BERT = "text.transformer."


class BiomedClip(OpenClipFamily):
    """BiomedCLIP, and other open_clip models whose text tower is a BERT."""

    name = "biomedclip"
    has_bert = True
    loading_code = f"""import json
import open_clip
{stock.LOCAL_FOLDER}
# The text encoder's configuration ships here, so no second repository is needed.
text_cfg = json.loads((folder / "{CONFIG}").read_text())["model_cfg"]["text_cfg"]
text_cfg.update(hf_model_name=str(folder / "{TEXT_CONFIG}"), hf_model_pretrained=False)
model, preprocess = open_clip.create_model_from_pretrained(f"local-dir:{{folder}}", text_cfg=text_cfg)
tokenizer = open_clip.get_tokenizer(f"local-dir:{{folder}}")
model.eval()"""

    def text_side(self, model: Model, files: Mapping[str, bytes], weights: Weights) -> tuple[Part, int]:
        if TEXT_CONFIG not in files:
            raise InputError(f"The checkpoint lacks {TEXT_CONFIG}. Run `vlmharden pull` on it.")
        config = parse_json(TEXT_CONFIG, files[TEXT_CONFIG])
        if config.get("model_type") != "bert":
            raise unsupported(
                "model_cfg.text_cfg.hf_model_name", f"a model of type {config.get('model_type')}"
            )
        encoder = build("BertModel", bert.bert_settings(config), add_pooling_layer=False)
        if model.text_cfg.context_length > encoder.config.max_position_embeddings:
            raise unsupported("model_cfg.text_cfg.context_length", "longer than the text encoder's positions")
        tensors = Names(_BERT).fill(encoder, weights)
        width = encoder.config.hidden_size
        head = filled(_head(model, width, width), weights)
        return Part(_backbone(model, encoder), head, tensors), encoder.config.vocab_size

    def blank_text(self, checkpoint: Checkpoint, *, width: int, layers: int) -> BlankText:
        """open_clip takes the tower's shape from the second repository. So a small BERT is what trains,
        and it ships written into that shape.
        """
        model = read_config(checkpoint.files[CONFIG]).model_cfg
        wide: Any = checkpoint.text.backbone.get_submodule("bert").config
        narrow = build(
            "BertModel", bert.narrowed(wide, width, layers), initialise=True, add_pooling_layer=False
        )
        head = _head(model, narrow.config.hidden_size, wide.hidden_size)

        def install() -> Checkpoint:
            tensors = {_BERT + name: tensor for name, tensor in bert.widened(narrow, wide).items()}
            tensors |= head.stored_tensors()
            first = head.tensor_names.get("before.0.weight", head.tensor_names["projection.weight"])
            tensors[first] = bert.first_copy(tensors[first], wide.hidden_size)
            return self.with_new_text(checkpoint, checkpoint.files, tensors)

        return BlankText(_backbone(model, narrow), head, install)


def _backbone(model: Model, encoder: Any) -> nn.Module:
    return bert.BertTexts(encoder, mean=model.text_cfg.hf_pooler_type == "mean_pooler")


def _head(model: Model, inputs: int, stored_width: int) -> Head:
    if model.text_cfg.hf_proj_type == "linear":
        return Head(nn.Linear(inputs, model.embed_dim, bias=False), {"projection": "text.proj"})
    hidden = (stored_width + model.embed_dim) // 2
    return Head(
        nn.Linear(hidden, model.embed_dim, bias=False),
        {"before.0": "text.proj.0", "projection": "text.proj.2"},
        before=nn.Sequential(nn.Linear(inputs, hidden, bias=False), nn.GELU()),
    )
