"""Text encoders that owe nothing to the released model."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vlmharden import InputError, NotApplicable, fetch_model
from vlmharden_builtin.families.stock import loading

TextEncoder = Callable[[Sequence[str]], Tensor]
TFIDF = "tf-idf"


def tfidf_encoder(corpus: Sequence[str], known: Sequence[str]) -> TextEncoder:
    """TF-IDF fitted on `corpus`, within the span of the `known` reports: a linear fit can use no more."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer(sublinear_tf=True, ngram_range=(1, 2), token_pattern=r"(?u)\b\w+\b")
    try:
        anchors = vectorizer.fit(corpus).transform(known)
    except ValueError:
        raise NotApplicable("the training reports have no words") from None
    variances, axes = np.linalg.eigh((anchors @ anchors.T).toarray())
    real = variances > 1e-8 * variances.max()
    basis = (axes[:, real] / np.sqrt(variances[real])).astype(np.float32)

    def encode(texts: Sequence[str]) -> Tensor:
        blocks = (texts[start : start + 4096] for start in range(0, len(texts), 4096))
        overlaps = (
            (vectorizer.transform(block) @ anchors.T).astype(np.float32).toarray() for block in blocks
        )
        return torch.from_numpy(np.concatenate([overlap @ basis for overlap in overlaps]))

    return encode


def hub_encoder(model: str, device: torch.device) -> TextEncoder:
    """The mean of the last hidden states of any transformers text model. None of its code is run."""
    folder = fetch_model(model).folder
    try:
        with loading("text encoder") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            network, found = transformers.AutoModel.from_pretrained(
                folder, trust_remote_code=False, dtype=torch.float32, output_loading_info=True
            )
            network = (network.get_encoder() if network.config.is_encoder_decoder else network).to(device)
            if lacking := [name for name in found["missing_keys"] if "pooler" not in name]:
                raise ValueError(f"it lacks {lacking[0]}")
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            network(**tokenizer(["a"], return_tensors="pt").to(device))
    except InputError as error:
        raise InputError(f"refit.outside_encoder must be {TFIDF} or a text model. {error}") from error
    limit = min(tokenizer.model_max_length, 512)

    @torch.no_grad()
    def encode(texts: Sequence[str]) -> Tensor:
        order = np.argsort([len(text) for text in texts])
        means = []
        for rows in np.array_split(order, len(order) // 32 + 1):
            batch = [texts[row] for row in rows]
            tokens = tokenizer(batch, padding=True, truncation=True, max_length=limit, return_tensors="pt")
            mask = tokens.to(device)["attention_mask"][..., None]
            means.append((network(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
        return torch.cat(means)[np.argsort(order)]

    return encode
