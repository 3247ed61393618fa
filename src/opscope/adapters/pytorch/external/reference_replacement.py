"""Replace objects wherever the program refers to them."""

import functools
import gc
import sys
from collections.abc import Mapping, Sequence
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any


def _replace_references_in_mapping(mapping: Any, replacements: Mapping[int, Any]) -> None:
    for key, value in list(mapping.items()):
        if id(value) in replacements:
            mapping[key] = replacements[id(value)]


def _replace_references_in_container(referrer: Any, replacements: Mapping[int, Any]) -> None:
    referrer_type = type(referrer)
    if referrer_type is dict:
        _replace_references_in_mapping(referrer, replacements)
    elif referrer_type is list:
        referrer[:] = [replacements.get(id(element), element) for element in referrer]
    elif referrer_type is CellType:
        referrer.cell_contents = replacements.get(id(referrer.cell_contents), referrer.cell_contents)
    elif referrer_type is functools.partial and id(referrer.func) in replacements:
        referrer.__setstate__((replacements[id(referrer.func)], referrer.args, referrer.keywords, vars(referrer)))
    # It may store its attributes inline.
    elif referrer_type.__dictoffset__ and not issubclass(referrer_type, type | FunctionType):
        _replace_references_in_mapping(object.__getattribute__(referrer, "__dict__"), replacements)


def _replace_references_in_class_attrs(class_dicts: Sequence[dict[str, Any]], replacements: Mapping[int, Any]) -> None:
    """A class caches its attributes, so they must be changed through the class and not through its dict."""
    for owner in gc.get_referrers(*class_dicts) if class_dicts else ():
        if issubclass(type(owner), type):
            for name, value in list(vars(owner).items()):
                if id(value) in replacements:
                    type.__setattr__(owner, name, replacements[id(value)])


def replace_object_references_globally(
    originals: tuple[Any, ...], substitutes: tuple[Any, ...], excluded_type: type
) -> None:
    """Replace references to `originals[i]` with `substitutes[i]`, except in instances of `excluded_type`.

    This covers globals, attributes, dicts, lists, closures, partials and, from Python 3.13, the calling thread's local
    variables. It does not cover tuples, default arguments or references that C code holds.
    """
    replacements = dict(zip(map(id, originals), substitutes, strict=True))
    referrers = [referrer for referrer in gc.get_referrers(*originals) if type(referrer) is not excluded_type]
    _replace_references_in_class_attrs(
        [referrer for referrer in referrers if type(referrer) is dict and "__module__" in referrer], replacements
    )
    for referrer in referrers:
        _replace_references_in_container(referrer, replacements)
    for module in list(sys.modules.values()):  # The collector does not list what `gc.freeze` has frozen.
        if type(module) is ModuleType:
            _replace_references_in_mapping(vars(module), replacements)
    frame: FrameType | None = sys._getframe(1).f_back
    while frame is not None:
        _replace_references_in_mapping(frame.f_locals, replacements)
        frame = frame.f_back
