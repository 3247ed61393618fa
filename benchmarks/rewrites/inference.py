"""The inference programs. In the modes `padded` and `packed`, row `i` has `SEQUENCE_LENGTHS[i]` tokens."""

import torch

from rewrites.port.attention import SequenceState

SEQUENCE_LENGTHS = (10, 8, 5, 3)
PREFILL_LENGTH = 7
MICRO_BATCH_SIZES = (3, 1)


def split_sequences(tokens):
    return [tokens[row, :length] for row, length in enumerate(SEQUENCE_LENGTHS)]


def run_reference_inference(model, inputs, mode):
    if mode in ("padded", "packed"):
        return torch.cat([model(sequence[None])[0] for sequence in split_sequences(*inputs)])
    return model(*inputs)


def decode_with_cache(model, tokens):
    cache = {}
    logits = [model(tokens[:, :PREFILL_LENGTH], SequenceState(torch.arange(PREFILL_LENGTH)[None], cache=cache))]
    for index in range(PREFILL_LENGTH, tokens.shape[1]):
        position = index - 1 if model.variant.has_fault("position_offset") else index
        positions = torch.tensor([[position]])  # blame: position_offset
        logits.append(model(tokens[:, index : index + 1], SequenceState(positions, cache=cache)))
    return torch.cat(logits, 1)


def run_left_padded(model, tokens):
    padded, is_token = torch.zeros_like(tokens), torch.zeros_like(tokens, dtype=torch.bool)
    for row, sequence in enumerate(split_sequences(tokens)):
        padded[row, -len(sequence) :] = sequence
        is_token[row, -len(sequence) :] = True
    positions = (is_token.cumsum(1) - 1).clamp(min=0)
    return model(padded, SequenceState(positions, is_token))[is_token]


def run_packed(model, tokens):
    positions = torch.cat([torch.arange(length) for length in SEQUENCE_LENGTHS])[None]
    segments = (positions == 0).cumsum(1)
    return model(torch.cat(split_sequences(tokens))[None], SequenceState(positions, segments))[0]


def split_micro_batches(tensors):
    return zip(*(tensor.split(MICRO_BATCH_SIZES) for tensor in tensors), strict=True)


def run_port_inference(model, inputs, mode):
    if mode == "batch":
        return model(*inputs)
    if mode == "micro_batches":
        return torch.cat([model(*micro_batch) for micro_batch in split_micro_batches(inputs)])
    return {"cached": decode_with_cache, "padded": run_left_padded, "packed": run_packed}[mode](model, *inputs)
