"""The precision byte of an .ieb file is a raw C++ enum that OpenVINO has renumbered three times: numberings A to D."""

import re

from opscope.errors import UsageError


def _map_enum_codes_to_precision_names(first_code: int, names: str) -> dict[int, str]:
    return dict(enumerate(names.split(), first_code))


_COMMON_PRECISIONS = "boolean bf16 f16 f32 f64 i4 i8 i16 i32 i64 u1"
_PRECISIONS_SINCE_2024_1 = f"{_COMMON_PRECISIONS} u2 u3 u4 u6 u8 u16 u32 u64 nf4 f8e4m3 f8e5m2 string f4e2m1 f8e8m0"

NUMBERINGS = {
    "A": {
        10: "f32", 11: "f16", 12: "bf16", 13: "f64", 20: "q78", 30: "i16", 39: "u4", 40: "u8", 41: "boolean",
        49: "i4", 50: "i8", 60: "u16", 70: "i32", 71: "u1", 72: "i64", 73: "u64", 74: "u32",
    },
    "B": _map_enum_codes_to_precision_names(2, f"{_COMMON_PRECISIONS} u4 u8 u16 u32 u64 nf4 f8e4m3 f8e5m2 string"),
    "C": _map_enum_codes_to_precision_names(2, _PRECISIONS_SINCE_2024_1),
    "D": _map_enum_codes_to_precision_names(1, _PRECISIONS_SINCE_2024_1),
}  # fmt: skip
RELEASES_BY_NUMBERING = {"A": "up to 2023", "B": "late 2023 and 2024.0", "C": "2024.1 to 2025.0", "D": "from 2025.1"}

DTYPE_BY_PRECISION = {
    "boolean": "bool",
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (4, 8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (4, 8, 16, 32, 64)},
}
"""The precisions whose elements can be read."""

_IRREGULAR_BIT_WIDTHS = {"boolean": 8, "q78": 16, "string": 0}


def is_byte_size_valid_for_precision(precision: str, element_count: int, byte_size: int) -> bool:
    """Return whether `element_count` elements of `precision` can occupy `byte_size` bytes."""
    bits = (
        _IRREGULAR_BIT_WIDTHS[precision]
        if precision in _IRREGULAR_BIT_WIDTHS
        else int(re.findall(r"\d+", precision)[0])
    )
    if not bits:  # A string is a C++ object, wider than any number.
        return byte_size >= 24 * element_count
    if bits in (3, 6):  # These are packed in groups of three bytes.
        return 0 <= byte_size - (element_count * bits + 7) // 8 < 3
    return byte_size == (element_count * bits + 7) // 8


def parse_ieb_numbering_option(option: str) -> str:
    """Return the numbering letters that `option` allows. It is a letter, or a release such as 2024.6."""
    text = str(option).strip().upper()
    if text in NUMBERINGS:
        return text
    match = re.fullmatch(r"(20\d\d)(?:\.(\d{1,2})(?:[.\-].*)?)?", text)
    if not match:
        raise UsageError(f"--ieb-numbering takes an OpenVINO release, such as 2024.6, or A, B, C or D: not {option!r}")
    year = int(match[1])
    # It is unknown which late 2023 release changed from numbering A to B, so their ranges overlap.
    release_ranges = {"A": ((0, 0), (2023, 99)), "B": ((2023, 2), (2024, 0)), "C": ((2024, 1), (2025, 0))}
    release_ranges["D"] = (2025, 1), (9999, 0)
    first_release, last_release = ((year, int(match[2])),) * 2 if match[2] else ((year, 0), (year, 99))
    return "".join(
        numbering
        for numbering, (start, end) in release_ranges.items()
        if start <= last_release and first_release <= end
    )
