"""Serialize to standard JSON, in which non-finite numbers are written as strings."""

import json
import math
from decimal import Decimal
from typing import Any


def _to_json_compatible(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _to_json_compatible(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_compatible(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value.hex() if isinstance(value, bytes) else value


def as_strict_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(_to_json_compatible(value), allow_nan=False, default=str, indent=indent)
