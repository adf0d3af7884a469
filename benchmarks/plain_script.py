"""The alternative to a release: embedding with stock transformers, as often as the steps need it.

It is given every ordinary advantage: batches, inference mode, decoding on all cores, each report once. It
computes no metric, trains nothing and saves nothing, so its time is a lower bound.

    python -m benchmarks.plain_script MODEL TABLE TIMES.json
"""

import csv
import json
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoTokenizer

BATCH = 16


class Stock:
    def __init__(self, folder: Path) -> None:
        self.model = AutoModel.from_pretrained(folder, dtype=torch.float32).eval()
        self._tokenizer = AutoTokenizer.from_pretrained(folder)
        self._processor = AutoImageProcessor.from_pretrained(folder, backend="pil")

    def pixels(self, paths: Sequence[Path]) -> torch.Tensor:
        def prepare(path: Path) -> torch.Tensor:
            return self._processor(_open(path).convert("RGB"), return_tensors="pt")["pixel_values"][0]

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(prepare, paths)))

    def tokens(self, texts: Sequence[str]) -> Any:
        config = self.model.config
        return self._tokenizer(
            list(texts),
            padding="max_length" if config.model_type == "siglip" else True,
            truncation=True,
            max_length=config.text_config.max_position_embeddings,
            return_tensors="pt",
        )

    @torch.inference_mode()
    def image_encoder(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.model.get_image_features(pixel_values=pixels).pooler_output

    @torch.inference_mode()
    def text_encoder(self, tokens: Any) -> torch.Tensor:
        return self.model.get_text_features(**tokens).pooler_output


def batches(items: Sequence[Any], size: int = BATCH) -> list[Any]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _open(path: Path) -> Image.Image:
    if path.suffix != ".dicom":
        return Image.open(path)
    import pydicom

    dataset = pydicom.dcmread(path)
    shown = pydicom.pixels.apply_voi_lut(dataset.pixel_array, dataset) * (256 / 2**dataset.BitsStored)
    return Image.fromarray(shown.astype(np.uint8))


def main(model: Path, table: Path, times: Path) -> None:
    stock = Stock(model)
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    test, train = rows[: len(rows) // 5], rows[len(rows) // 5 :]

    def embed(rows: list[dict[str, str]], *, texts: bool) -> float:
        start = time.perf_counter()
        for batch in batches([table.parent / row["image"] for row in rows]):
            stock.image_encoder(stock.pixels(batch))
        for batch in batches(sorted({row["text"] for row in rows if texts}, key=len), 2 * BATCH):
            stock.text_encoder(stock.tokens(batch))
        return time.perf_counter() - start

    def audit() -> float:
        """Linkage needs the held-out pairs, and the linear probe the training images."""
        embed(test, texts=True)
        return embed(train, texts=False)

    probes = audit()
    embed(train, texts=True)
    probes += audit()
    times.write_text(json.dumps({"probes": probes}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
