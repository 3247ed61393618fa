"""Snapshot and restore the objects reachable from a function and its arguments, so that it can be rerun identically."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAX_REACHABLE_OBJECTS = 1_000_000
_LIBRARY_PACKAGES = (sys.stdlib_module_names - {"types", "argparse", "collections"}) | {"torch", "opscope"}
RNG_TYPES = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def _iter_referenced_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    yield from (
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in _iter_referenced_names(constant)
    )


def _is_stdlib_torch_or_opscope_module(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARY_PACKAGES


def _list_referents(item: Any) -> list[Any]:
    """Return the objects that `item` refers to directly, excluding library internals."""
    if isinstance(item, dict):
        return list(item.values())
    if isinstance(item, list | tuple | set):
        return list(item)
    if isinstance(item, MethodType | functools.partial):
        return [item.__self__, item.__func__] if isinstance(item, MethodType) else [item.func, item.args, item.keywords]
    if isinstance(item, FunctionType):
        if _is_stdlib_torch_or_opscope_module(item.__globals__.get("__name__")):
            return [getattr(item, "__wrapped__", None)]
        used_globals = (item.__globals__.get(name) for name in _iter_referenced_names(item.__code__))
        return [*(item.__closure__ or ()), item.__defaults__, *used_globals]
    if isinstance(item, CellType):
        with contextlib.suppress(ValueError):
            return [item.cell_contents]
    if isinstance(item, torch.nn.Module):
        return [vars(item), type(item).forward]
    is_traversed = isinstance(item, torch.optim.Optimizer) or not _is_stdlib_torch_or_opscope_module(
        type(item).__module__
    )
    return [vars(item)] if is_traversed and isinstance(getattr(item, "__dict__", None), dict) else []


def find_reachable_objects(*roots: Any, leaf_types: tuple[type, ...] = ()) -> list[Any]:
    """Return `roots` and the objects reachable from them. Instances of `leaf_types` are included but not traversed."""
    objects, visited_ids = list(roots), set(map(id, roots))
    for item in objects:
        for referent in (
            _list_referents(item) if len(objects) < _MAX_REACHABLE_OBJECTS and not isinstance(item, leaf_types) else ()
        ):
            if id(referent) not in visited_ids and not isinstance(referent, str | bytes | int | float | type):
                visited_ids.add(id(referent))
                objects.append(referent)
    return objects


def _snapshot_tensor(tensor: Tensor) -> Callable[[], None]:
    data, saved_values = tensor.data, tensor.detach().clone()
    gradient = tensor.grad if tensor.is_leaf else None

    def restore_tensor() -> None:
        with torch.inference_mode(tensor.is_inference()):
            if tensor.layout == torch.strided and not torch.equal(data, saved_values) and 0 not in data.stride():
                data.copy_(saved_values)
        if tensor.is_leaf and tensor.grad is not gradient:
            tensor.grad = gradient

    return restore_tensor


def create_state_restore_callback(item: Any) -> Callable[[], None] | None:
    """Return a callback that restores the current state of `item`, or None if its type is not supported."""
    if isinstance(item, Tensor):
        return None if item.is_meta or torch.nn.parameter.is_lazy(item) else _snapshot_tensor(item)
    if isinstance(item, torch.Generator):
        return functools.partial(item.set_state, item.get_state())  # type: ignore[return-value]
    if isinstance(item, random.Random):
        return functools.partial(item.setstate, item.getstate())
    if isinstance(item, np.random.Generator):
        return functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if isinstance(item, np.random.RandomState):
        return functools.partial(item.set_state, item.get_state())
    if isinstance(item, CellType) and (content := _list_referents(item)):
        return lambda: setattr(item, "cell_contents", content[0])
    if not isinstance(item, dict | list | set):
        return None
    saved_items = dict(item) if isinstance(item, dict) else list(item)

    def restore_container() -> None:
        if list(map(id, _list_referents(item))) != list(map(id, _list_referents(saved_items))):
            item.clear()
            item.extend(saved_items) if isinstance(item, list) else item.update(saved_items)

    return restore_container


@contextlib.contextmanager
def restore_object_state_on_exit(objects: list[Any]) -> Iterator[None]:
    """Restore `objects` and their gradients on exit."""
    gradients = [item.grad for item in objects if isinstance(item, Tensor) and item.is_leaf]
    restore_callbacks = list(filter(None, map(create_state_restore_callback, [*objects, *gradients])))
    try:
        yield
    finally:
        for restore_callback in restore_callbacks:
            restore_callback()
