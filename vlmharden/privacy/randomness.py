"""The randomness of DP training. It takes no seed, and is never stored."""

import secrets

import numpy as np
import torch
from randomgen import AESCounter
from torch import Tensor

from vlmharden.cohort.records import Indices

GENERATOR = "AES-128 in counter mode, keyed by the operating system"


class SecretRandomness:
    def __init__(self) -> None:
        self._generator = np.random.Generator(AESCounter(key=secrets.randbits(128)))

    def poisson_sample(self, population: int, rate: float) -> Indices:
        return np.flatnonzero(self._generator.random(population) < rate)

    def noised(self, value: Tensor, deviation: float) -> Tensor:
        """Noise is drawn and added in float64 and the sum rounded once, so that its low bits tell nothing."""
        noise = torch.from_numpy(self._generator.standard_normal(value.shape)).to(value.device)
        return noise.mul_(deviation).add_(value).to(value.dtype)
