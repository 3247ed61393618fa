"""Compute the hash in a TBE kernel's `fusion_op_name`."""

import json
import struct
from typing import Any

_MULTIPLIER, _SEED, _UINT64_MASK = 0xC6A4A7935BD1E995, 0xC70F6907, (1 << 64) - 1


def _xor_shift_hash_bits(value: int) -> int:
    return value ^ value >> 47


def compute_std_hash(data: bytes) -> int:
    """Return libstdc++'s `std::hash<std::string>` of `data`, which is MurmurHash64A."""
    aligned_length = len(data) // 8 * 8
    state = _SEED ^ len(data) * _MULTIPLIER & _UINT64_MASK
    for (word,) in struct.iter_unpack("<Q", data[:aligned_length]):
        state = (
            state ^ _xor_shift_hash_bits(word * _MULTIPLIER & _UINT64_MASK) * _MULTIPLIER
        ) * _MULTIPLIER & _UINT64_MASK
    if data[aligned_length:]:
        state = (state ^ int.from_bytes(data[aligned_length:], "little")) * _MULTIPLIER & _UINT64_MASK
    return _xor_shift_hash_bits(_xor_shift_hash_bits(state) * _MULTIPLIER & _UINT64_MASK)


def remove_name_keys_from_entries(entry: Any) -> Any:
    """Return the tensor `entry`, or each entry of a list, without the key "name"."""
    if isinstance(entry, list):
        return list(map(remove_name_keys_from_entries, entry))
    return entry and {key: value for key, value in entry.items() if key != "name"}


def hash_op_list(op_list: list[dict[str, Any]], with_output_data: bool) -> int:
    """Return the hash of `op_list`. Early MindSpore releases include `output_data_desc` in it, and later ones do
    not.
    """
    excluded_keys = ("op_name", "name", "ori_name", "pattern", *(() if with_output_data else ("output_data_desc",)))
    nodes = [
        {
            key: remove_name_keys_from_entries(value) if key in ("input_desc", "output_desc") else value
            for key, value in node.items()
            if key not in excluded_keys
        }
        for node in op_list
    ]
    text = json.dumps(nodes, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return compute_std_hash(text.encode(errors="backslashreplace"))
