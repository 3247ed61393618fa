"""The four architectures, each with its implementations, data, optimizer, execution modes and faults."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from rewrites import faults
from rewrites.inference import SEQUENCE_LENGTHS
from rewrites.port.decoder import DecoderPort
from rewrites.port.unet import UNetPort
from rewrites.port.vision_transformer import VisionTransformerPort
from rewrites.reference import decoder, unet, vision_transformer
from rewrites.training import IGNORED_TARGET

BATCH_SIZE = len(SEQUENCE_LENGTHS)
LAYER_COUNT = 2
TRAINING_MODES = ("training", "accumulation")


class Architecture(NamedTuple):
    """`build_reference` takes a `Variant`. `generate_batch` returns the model's inputs, followed by the targets."""

    name: str
    build_reference: Callable
    port_class: type
    generate_batch: Callable
    fault_kinds: tuple[faults.FaultKind, ...]
    build_optimizer: Callable = partial(torch.optim.SGD, lr=1e-2, momentum=0.9)
    inference_modes: tuple[str, ...] = ("batch", "micro_batches")
    layer_count: int = LAYER_COUNT


def generate_token_batch():
    tokens = torch.randint(1, decoder.VOCABULARY_SIZE, (BATCH_SIZE, max(SEQUENCE_LENGTHS) + 1))
    is_ignored = torch.arange(max(SEQUENCE_LENGTHS)) >= torch.tensor(SEQUENCE_LENGTHS)[:, None]
    return tokens[:, :-1].contiguous(), tokens[:, 1:].masked_fill(is_ignored, IGNORED_TARGET)


def generate_classification_batch():
    images = torch.randn(BATCH_SIZE, 3, vision_transformer.IMAGE_SIZE, vision_transformer.IMAGE_SIZE)
    return images, torch.randint(vision_transformer.CLASS_COUNT, (BATCH_SIZE,))


def generate_denoising_batch():
    images = torch.randn(BATCH_SIZE, 3, unet.IMAGE_SIZE, unet.IMAGE_SIZE)
    return images, torch.randint(50, (BATCH_SIZE,)), torch.randn_like(images)


_DECODER = Architecture(
    "decoder",
    partial(decoder.Decoder, layer_count=LAYER_COUNT),
    DecoderPort,
    generate_token_batch,
    faults.DECODER_FAULTS,
    partial(torch.optim.AdamW, lr=1e-3),
    ("batch", "micro_batches", "cached", "padded", "packed"),
)
ARCHITECTURES = (
    _DECODER,
    _DECODER._replace(
        name="mixture_of_experts",
        build_reference=partial(decoder.Decoder, layer_count=LAYER_COUNT, has_experts=True),
        fault_kinds=faults.DECODER_FAULTS + 3 * faults.ROUTING_FAULTS,  # About 40% of the draws are routing faults.
    ),
    Architecture(
        "vision_transformer",
        partial(vision_transformer.VisionTransformer, layer_count=LAYER_COUNT),
        VisionTransformerPort,
        generate_classification_batch,
        faults.VISION_TRANSFORMER_FAULTS,
    ),
    Architecture(
        "unet", lambda variant: unet.UNet(), UNetPort, generate_denoising_batch, faults.UNET_FAULTS, layer_count=3
    ),
)
