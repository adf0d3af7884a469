"""Checkpoints with seeded random weights, in the layouts that the field publishes.

Names and shapes are spelled out here, apart from the code under test. `parity/run.py` has the stock
libraries load them strictly.
"""

import json
import math
import string
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from vlmharden.demo.captions import caption_words

TEXT_REPO = "microsoft/BiomedNLP-BiomedBERT-base-uncased-abstract"
BERT_BASE = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
SMALL_BERT = BERT_BASE | {
    "vocab_size": 600,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
NEVER_RUN = "raise SystemExit('repository code was run')\n"
_WORDS = "no acute process small left right pleural effusion edema heart lungs is are clear normal the of"


def seeded(name, shape, seed=0):
    """Depends on the name alone, and is scaled so that a deep network still tells inputs apart."""
    if name.endswith("num_batches_tracked"):
        return torch.tensor(7)
    random = np.random.RandomState(zlib.crc32(name.encode()) ^ seed)
    noise = torch.from_numpy(random.uniform(-1, 1, math.prod(shape)).astype("f4")).reshape(shape)
    if name.endswith("running_var") or (len(shape) == 1 and name.endswith("weight")):
        return (0.3 if name.endswith("bn3.weight") else 1) * (1 + 0.2 * noise)
    return noise * (0.05 if len(shape) == 1 else math.sqrt(3 / math.prod(shape[1:])))


def _tensors(shapes):
    return {name: seeded(name, shape) for name, shape in shapes.items()}


def _affine(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _json(path, value):
    path.write_text(json.dumps(value, indent=2))


def _bert(prefix, config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], width),
        "embeddings.position_embeddings.weight": (config["max_position_embeddings"], width),
        "embeddings.token_type_embeddings.weight": (2, width),
        **_affine("embeddings.LayerNorm", width),
    }
    for number in range(config["num_hidden_layers"]):
        layer = f"encoder.layer.{number}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= _affine(f"{layer}.attention.{name}", width, width)
        shapes |= _affine(f"{layer}.attention.output.LayerNorm", width)
        shapes |= _affine(f"{layer}.intermediate.dense", inner, width)
        shapes |= _affine(f"{layer}.output.dense", width, inner) | _affine(f"{layer}.output.LayerNorm", width)
    tensors = _tensors({prefix + name: shape for name, shape in shapes.items()})
    positions = torch.arange(config["max_position_embeddings"])[None]
    return tensors | {f"{prefix}embeddings.position_ids": positions}


def _write_wordpieces(folder, size, **config):
    letters = string.ascii_lowercase + string.digits
    words = sorted(set(f"{_WORDS} {caption_words()}".lower().split()))
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.punctuation, *letters]
    tokens = list(
        dict.fromkeys([*tokens, *(f"##{letter}" for letter in letters), *filter(str.isalpha, words)])
    )
    tokens += [f"[unused{number}]" for number in range(size - len(tokens))]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    _json(
        folder / "tokenizer_config.json",
        {"do_lower_case": True, "tokenizer_class": "BertTokenizer", **config},
    )


def write_clip_tokenizer(folder, merges):
    """CLIP's byte-pair tokenizer with these merges. Returns its size."""
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{byte}</w>" for byte in alphabet), *(merge.replace(" ", "") for merge in merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    _json(folder / "vocab.json", {token: number for number, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges]) + "\n", "utf-8")
    _json(folder / "tokenizer_config.json", {"tokenizer_class": "CLIPTokenizer"})
    return len(tokens)


def _word_merges():
    merges = []
    for word in _WORDS.split():
        pieces = [*word[:-1], f"{word[-1]}</w>"]
        merges += [f"{''.join(pieces[:end])} {pieces[end]}" for end in range(1, len(pieces))]
    return list(dict.fromkeys(merges))


def _resblocks(prefix, width, layers):
    shapes = {}
    for number in range(layers):
        block = f"{prefix}transformer.resblocks.{number}"
        shapes |= {
            f"{block}.attn.in_proj_weight": (3 * width, width),
            f"{block}.attn.in_proj_bias": (3 * width,),
        }
        shapes |= _affine(f"{block}.attn.out_proj", width, width)
        shapes |= _affine(f"{block}.ln_1", width) | _affine(f"{block}.ln_2", width)
        shapes |= _affine(f"{block}.mlp.c_fc", 4 * width, width) | _affine(
            f"{block}.mlp.c_proj", width, 4 * width
        )
    return shapes


def _write_open_clip_files(folder, model, tensors, preprocess):
    _json(folder / "open_clip_config.json", {"model_cfg": model, "preprocess_cfg": preprocess or {}})
    torch.save(tensors | {"logit_scale": torch.tensor(4.0)}, folder / "open_clip_pytorch_model.bin")
    return folder


def write_open_clip(folder, *, merges=None, custom_text=False, quick_gelu=False, preprocess=None):
    """With CLIP's own `merges`, a ViT-B-32 that uses open_clip's built-in tokenizer."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tokens = write_clip_tokenizer(folder, merges or _word_merges())
    if merges:
        joint, vision = 512, {"image_size": 224, "layers": 12, "width": 768, "patch_size": 32}
        text = {"width": 512, "heads": 8, "layers": 12}
    else:
        joint, vision = 32, {"image_size": 48, "layers": 2, "width": 32, "head_width": 16, "patch_size": 16}
        text = {"width": 32, "heads": 2, "layers": 2, "hf_tokenizer_name": "lab/tokenizer"}
    width, patch, prefix = vision["width"], vision["patch_size"], "text." if custom_text else ""
    shapes = {
        "visual.class_embedding": (width,),
        "visual.positional_embedding": ((vision["image_size"] // patch) ** 2 + 1, width),
        "visual.conv1.weight": (width, 3, patch, patch),
        "visual.proj": (width, joint),
        **_affine("visual.ln_pre", width),
        **_affine("visual.ln_post", width),
        **_resblocks("visual.", width, vision["layers"]),
        f"{prefix}token_embedding.weight": (tokens, text["width"]),
        f"{prefix}positional_embedding": (77, text["width"]),
        f"{prefix}text_projection": (text["width"], joint),
        **_affine(f"{prefix}ln_final", text["width"]),
        **_resblocks(prefix, text["width"], text["layers"]),
    }
    text |= {"context_length": 77, "vocab_size": tokens}
    model = {"embed_dim": joint, "vision_cfg": vision, "text_cfg": text}
    model |= {"custom_text": custom_text, "quick_gelu": quick_gelu}
    return _write_open_clip_files(folder, model, _tensors(shapes), preprocess)


def write_biomedclip(folder, *, full_size=False, pulled=True, mean_pooled=False):
    """Unless `pulled`, as it is published: without the configuration that lies in `TEXT_REPO`."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    bert, joint, width, depth = (BERT_BASE, 512, 768, 12) if full_size else (SMALL_BERT, 32, 32, 2)
    vision = {
        "timm_model_name": "vit_base_patch16_224",
        "timm_model_pretrained": False,
        "timm_pool": "avg" if mean_pooled else "",
        "timm_proj": "linear",
        "image_size": 224,
        **({} if full_size else {"timm_model_kwargs": {"embed_dim": width, "depth": depth, "num_heads": 2}}),
    }
    text = {
        "hf_model_name": TEXT_REPO,
        "hf_tokenizer_name": TEXT_REPO,
        "hf_proj_type": "linear" if mean_pooled else "mlp",
        "hf_pooler_type": "mean_pooler" if mean_pooled else "cls_last_hidden_state_pooler",
        "context_length": 256,
    }
    shapes = {
        "visual.trunk.cls_token": (1, 1, width),
        "visual.trunk.pos_embed": (1, 197, width),
        **_affine("visual.trunk.patch_embed.proj", width, 3, 16, 16),
        **_affine("visual.trunk.norm", width),
        "visual.head.proj.weight": (joint, width),
    }
    for number in range(depth):
        block = f"visual.trunk.blocks.{number}"
        shapes |= _affine(f"{block}.norm1", width) | _affine(f"{block}.norm2", width)
        shapes |= _affine(f"{block}.attn.qkv", 3 * width, width) | _affine(f"{block}.attn.proj", width, width)
        shapes |= _affine(f"{block}.mlp.fc1", 4 * width, width) | _affine(
            f"{block}.mlp.fc2", width, 4 * width
        )
    if mean_pooled:
        shapes["text.proj.weight"] = (joint, bert["hidden_size"])
    else:
        hidden = (bert["hidden_size"] + joint) // 2
        shapes |= {"text.proj.0.weight": (hidden, bert["hidden_size"]), "text.proj.2.weight": (joint, hidden)}
    _write_wordpieces(folder, bert["vocab_size"])
    if pulled:
        _json(folder / "text_encoder_config.json", {"model_type": "bert", **bert})
    model = {"embed_dim": joint, "vision_cfg": vision, "text_cfg": text}
    return _write_open_clip_files(folder, model, _tensors(shapes) | _bert("text.transformer.", bert), None)


def _batch_norm(name, width):
    statistics = {f"{name}.running_mean": (width,), f"{name}.running_var": (width,)}
    return _affine(name, width) | statistics | {f"{name}.num_batches_tracked": ()}


def _resnet50(stem):
    shapes = {"conv1.weight": (stem, 3, 7, 7), **_batch_norm("bn1", stem), **_affine("fc", 1000, 32 * stem)}
    inputs = stem
    for stage, depth in enumerate((3, 4, 6, 3)):
        width = stem << stage
        for number in range(depth):
            block = f"layer{stage + 1}.{number}"
            convolutions = [(width, inputs, 1, 1), (width, width, 3, 3), (4 * width, width, 1, 1)]
            for step, shape in enumerate(convolutions, 1):
                shapes |= {f"{block}.conv{step}.weight": shape, **_batch_norm(f"{block}.bn{step}", shape[0])}
            if number == 0:
                shapes[f"{block}.downsample.0.weight"] = (4 * width, inputs, 1, 1)
                shapes |= _batch_norm(f"{block}.downsample.1", 4 * width)
            inputs = 4 * width
    return {f"encoder.encoder.{name}": shape for name, shape in shapes.items()}


def _temporal(inputs):
    shapes = {"backbone_to_vit.weight": (256, inputs, 1, 1), "missing_previous_emb": (1, 256, 1, 1)}
    shapes |= {"vit_pooler.type_embed": (2, 1, 256), **_affine("vit_pooler.norm_post", 256)}
    for number in range(3):
        block = f"vit_pooler.blocks.{number}"
        shapes |= {f"{block}.attn.proj_{role}.weight": (256, 256) for role in "qkv"}
        shapes |= _affine(f"{block}.norm1", 256) | _affine(f"{block}.norm2", 256)
        for name in ("attn.proj", "mlp.fc1", "mlp.fc2"):
            shapes |= _affine(f"{block}.{name}", 256, 256)
    return {f"encoder.{name}": shape for name, shape in shapes.items()}


def _write_biovil(folder, temporal, stem, bert):
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    width = bert["hidden_size"]
    image = _resnet50(stem) | (_temporal(32 * stem) if temporal else {})
    image["projector.model.0.weight"] = (128, 512 if temporal else 32 * stem, 1, 1)
    image |= _batch_norm("projector.model.1", 128) | _affine("projector.model.3", 128, 128, 1, 1)
    name = "biovil_t_image_model" if temporal else "biovil_image_resnet50"
    torch.save(_tensors(image), folder / f"{name}_proj_size_128.pt")

    text = _bert("bert.", bert) | _tensors(
        _affine("bert.pooler.dense", width, width)
        | _affine("cls.predictions.transform.dense", width, width)
        | _affine("cls.predictions.transform.LayerNorm", width)
        | {"cls.predictions.bias": (bert["vocab_size"],)}
        | _affine("cls_projection_head.dense_to_hidden", 128, width)
        | _affine("cls_projection_head.LayerNorm", 128)
        | _affine("cls_projection_head.dense_to_output", 128, 128)
    )
    if temporal:
        save_file(text, folder / "model.safetensors", metadata={"format": "pt"})
    else:
        text["cls.predictions.decoder.weight"] = text["bert.embeddings.word_embeddings.weight"]
        text["cls.predictions.decoder.bias"] = text["cls.predictions.bias"]
        torch.save(text, folder / "pytorch_model.bin")
    config = bert | {
        "architectures": ["CXRBertModel"],
        "auto_map": {
            "AutoConfig": "configuration_cxrbert.CXRBertConfig",
            "AutoModel": "modeling_cxrbert.CXRBertModel",
        },
        "attention_probs_dropout_prob": 0.25,
        "hidden_dropout_prob": 0.25,
        "projection_size": 128,
    }
    _json(folder / "config.json", config | ({} if temporal else {"model_type": "cxr-bert"}))
    code = {"AutoTokenizer": ["configuration_cxrbert.CXRBertTokenizer", None]}
    _write_wordpieces(folder, bert["vocab_size"], tokenizer_class="CXRBertTokenizer", auto_map=code)
    for name in ("configuration_cxrbert.py", "modeling_cxrbert.py"):
        (folder / name).write_text(NEVER_RUN)
    return folder


def write_biovil_t(folder, *, stem=4, bert=SMALL_BERT):
    """The stock library loads only a `stem` of 64, the real ResNet-50. A narrow one is far quicker."""
    return _write_biovil(folder, True, stem, bert)


def write_biovil(folder, *, stem=4, bert=SMALL_BERT):
    return _write_biovil(folder, False, stem, bert)


def write_siglip2(folder, *, naflex=False, image_size=32, patch_size=16):
    """Gemma's tokenizer keeps capitals. At 448 and 14 it is MedSigLIP's layout."""
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", *string.printable]
    tokenizer = (tf.Siglip2Tokenizer if naflex else tf.GemmaTokenizer)(
        vocab={token: number for number, token in enumerate(tokens)},
        merges=[],
        add_eos_token=True,
        padding_side="right",
        model_input_names=["input_ids"],
    )
    tokenizer.save_pretrained(folder)
    tower = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = tower | {"vocab_size": 600}, tower | {"patch_size": patch_size}
    if naflex:
        model = tf.Siglip2Model(
            tf.Siglip2Config(text_config=text, vision_config=vision | {"num_patches": 16})
        )
        processor = tf.Siglip2ImageProcessorPil(patch_size=patch_size, max_num_patches=30)
    else:
        model = tf.SiglipModel(
            tf.SiglipConfig(text_config=text, vision_config=vision | {"image_size": image_size})
        )
        processor = tf.SiglipImageProcessorPil(size={"height": image_size, "width": image_size})
    model.load_state_dict(_tensors({name: tensor.shape for name, tensor in model.state_dict().items()}))
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
