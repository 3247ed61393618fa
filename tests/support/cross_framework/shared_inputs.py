"""The initial weights and the batches that both frameworks use."""

import zlib

import numpy as np

STEPS = 3
VOCABULARY, WIDTH, LENGTH, HEADS = 40, 32, 12, 4


def make_weight(name, shape, fault=None):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape).astype(np.float32)
    values = (
        1 + values / 10
        if "norm.weight" in name
        else values / np.float32(np.prod(shape[1:]) if shape[1:] else 25) ** 0.5
    )
    return (values * (1.02 if fault == "weight" and name == "fc.weight" else 1)).astype(np.float32)


def generate_batches(model, fault=None):
    generator = np.random.default_rng(1)
    for step in range(STEPS):
        x = (
            generator.integers(0, VOCABULARY, (4, LENGTH))
            if model == "attention"
            else generator.standard_normal((8, 3, 10, 10))
        )
        x = x * 1.01 if fault == "input" and step == 1 else x
        yield (
            x.astype(np.int32 if model == "attention" else np.float32),
            generator.integers(0, 5, len(x)).astype(np.int32),
        )
