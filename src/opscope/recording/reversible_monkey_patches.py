"""Monkey patches and import hooks that are removed when a recording ends."""

import functools
import gc
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def find_live_instances[Kind](instance_type: type[Kind]) -> list[Kind]:
    """Return every instance of `instance_type` that the garbage collector tracks."""
    # `isinstance` would read `__class__`, which initializes every lazy proxy on the heap.
    return [instance for instance in gc.get_objects() if issubclass(type(instance), instance_type)]


class PatchStack(ExitStack):
    """An `ExitStack` that reverts its patches when it is closed."""

    def patch_attribute_until_closed(self, owner: Any, name: str, replacement: Any) -> None:
        is_inherited = name not in vars(owner)
        original = vars(owner).get(name)
        setattr(owner, name, replacement)

        def restore_attribute() -> None:
            # If another library has patched the attribute since, `replacement` stays in its call chain and must forward
            # calls.
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if is_inherited else setattr(owner, name, original)

        self.callback(restore_attribute)

    def wrap_function(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Replace `owner.name` with a function that calls `wrapper(original, *args, **kwargs)`."""
        original = getattr(owner, name)
        self.patch_attribute_until_closed(
            owner, name, functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        )

    def call_after_import(self, module_name: str, action: Callable[[], None]) -> None:
        """Call `action` once the program has imported `module_name`.

        The module is not imported here, since the program may first set environment variables that the import reads.
        """
        if module_name in sys.modules:
            action()
            return
        import_hook = _PostImportHook(module_name, action)
        sys.meta_path.insert(0, import_hook)
        self.callback(import_hook.uninstall_import_hook)


class _PostImportHook(importlib.abc.MetaPathFinder):
    """A meta path finder that calls `action` after the module `name` has been executed."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._module_name, self._action = name, action
        self._is_searching = False

    def uninstall_import_hook(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._module_name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module  # This is another hook's wrapper if two hooks wait for the same module.

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            execute(module)
            if self in sys.meta_path:
                self.uninstall_import_hook()
                self._action()

        loader.exec_module = exec_module
        return spec
