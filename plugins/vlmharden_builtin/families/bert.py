"""BERT as a text backbone, and a small BERT written into the shape of a large one."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from vlmharden import device_of, pad_tokens

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# The weights are stored under the names of a plain BERT, whatever class wraps it.
_WRAPPER_KEYS = {"model_type", "architectures", "auto_map", "dtype", "torch_dtype"}


def bert_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _WRAPPER_KEYS}


class BertTexts(nn.Module):
    """The last hidden state at the first position, or its mean over the text."""

    def __init__(self, bert: Any, *, mean: bool = False) -> None:
        super().__init__()
        self.bert = bert
        self.mean = mean

    def forward(self, batch: list[list[int]]) -> Tensor:
        pad_id = self.bert.config.pad_token_id or 0
        ids, mask = pad_tokens(batch, pad_id, max(map(len, batch)), device_of(self))
        hidden: Tensor = self.bert(input_ids=ids, attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) if self.mean else hidden[:, 0]


def narrowed(wide: Any, width: int, layers: int) -> dict[str, Any]:
    """The settings of a BERT, of about that size, which `widened` can fit into the config `wide`."""
    head_width = wide.hidden_size // wide.num_attention_heads
    fitting = [
        (size, heads)
        for size in range(1, wide.hidden_size + 1)
        for heads in range(1, wide.num_attention_heads + 1)
        if wide.hidden_size % size == 0 and size % heads == 0 and size // heads <= head_width
    ]
    size, heads = min(fitting, key=lambda fit: (abs(fit[0] - width), abs(fit[1] - 4)))
    return {
        **bert_settings(wide.to_dict()),
        **NO_DROPOUT,
        "hidden_size": size,
        "num_attention_heads": heads,
        "intermediate_size": min(2 * size, wide.intermediate_size),
        "num_hidden_layers": min(layers, wide.num_hidden_layers),
    }


def widened(narrow: Any, wide: Any) -> dict[str, Tensor]:
    """The tensors of a BERT of the config `wide`, whose hidden states are those of `narrow`, repeated.

    Repeating a vector keeps its mean and variance, and so LayerNorm's result. Each layer reads the first
    copy and writes to all. Spare attention heads and spare units are zero.
    """
    small = narrow.config
    state = {name: tensor.cpu() for name, tensor in narrow.state_dict().items()}
    copies = wide.hidden_size // small.hidden_size
    heads, head_width = small.num_attention_heads, small.hidden_size // small.num_attention_heads
    wide_head = wide.hidden_size // wide.num_attention_heads

    def repeated(rows: Tensor) -> Tensor:
        return torch.cat([rows] * copies)

    def spread(rows: Tensor) -> Tensor:
        """Each narrow attention head at the start of a wide one."""
        placed = rows.new_zeros(wide.num_attention_heads, wide_head, *rows.shape[1:])
        placed[:heads, :head_width] = rows.unflatten(0, (heads, head_width))
        return placed.flatten(0, 1)

    def units(rows: Tensor) -> Tensor:
        return torch.cat([rows, rows.new_zeros(wide.intermediate_size - len(rows), *rows.shape[1:])])

    def widen(name: str, tensor: Tensor) -> Tensor:
        if name.startswith("embeddings.") or "LayerNorm" in name:
            return torch.cat([tensor] * copies, -1)
        if ".self." in name or ".intermediate." in name:
            if ".query." in name:  # Scores are divided by the root of the head's width.
                tensor = tensor * math.sqrt(wide_head / head_width)
            rows = spread(tensor) if ".self." in name else units(tensor)
            return rows if rows.dim() == 1 else first_copy(rows, wide.hidden_size)
        if tensor.dim() == 2:
            tensor = (spread if ".attention." in name else units)(tensor.T).T
        return repeated(tensor)

    # A layer that adds zero and normalises passes on a vector that is normalised already. So the spare
    # layers follow the live ones, and the last live LayerNorm's gain and bias move to the very end.
    live = f"encoder.layer.{small.num_hidden_layers - 1}."
    last = {name.removeprefix(live): tensor for name, tensor in state.items() if name.startswith(live)}
    idle = {name: torch.full_like(t, name.endswith("LayerNorm.weight")) for name, t in last.items()}
    for layer in range(small.num_hidden_layers, wide.num_hidden_layers):
        state |= {f"encoder.layer.{layer}.{name}": tensor for name, tensor in idle.items()}
    for name in ("output.LayerNorm.weight", "output.LayerNorm.bias"):
        state[live + name] = idle[name]
        state[f"encoder.layer.{wide.num_hidden_layers - 1}.{name}"] = last[name]
    return {name: widen(name, tensor) for name, tensor in state.items()}


def first_copy(weight: Tensor, width: int) -> Tensor:
    """A linear layer's weight, for a repeated input of that width."""
    return pad(weight, (0, width - weight.shape[1]))
