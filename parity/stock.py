"""Runs in the stock libraries' environment: loads each folder by its card's code, and embeds the inputs."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image


def open_clip_embeddings(loaded: dict[str, Any], images: list[Path], texts: list[str]) -> tuple[Any, Any]:
    pixels = torch.stack([loaded["preprocess"](Image.open(path)) for path in images])
    return loaded["model"].encode_image(pixels), loaded["model"].encode_text(loaded["tokenizer"](texts))


def hi_ml_embeddings(loaded: dict[str, Any], images: list[Path], texts: list[str]) -> tuple[Any, Any]:
    from health_multimodal.image.data.io import load_image

    _, found = type(loaded["text_model"]).from_pretrained(loaded["folder"], output_loading_info=True)
    if found["missing_keys"]:
        raise SystemExit(f"The stock class had to invent {found['missing_keys']}.")
    pixels = torch.stack([loaded["transform"](load_image(path)) for path in images])
    tokens = loaded["tokenizer"](
        [text.rstrip("!?.") for text in texts],
        padding=True,
        truncation=True,
        max_length=512,
        return_tensors="pt",
    )
    return (
        loaded["image_model"](pixels).projected_global_embedding,
        loaded["text_model"].get_projected_text_embeddings(tokens["input_ids"], tokens["attention_mask"]),
    )


def main(work: Path) -> None:
    plan = json.loads((work / "plan.json").read_text())
    embeddings = {}
    for name, job in plan["jobs"].items():
        loaded = {"source": job["folder"]}
        exec(job["code"], loaded)
        embed = open_clip_embeddings if "preprocess" in loaded else hi_ml_embeddings
        with torch.no_grad():
            image, text = embed(loaded, [Path(path) for path in plan["images"]], plan["texts"])
        embeddings |= {f"{name} image": image.detach().numpy(), f"{name} text": text.numpy()}
    np.savez(work / "stock.npz", **embeddings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
