"""The exceptions that opscope raises. The command line converts each to a message and exit status 2."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class OpscopeError(Exception):
    """Base class of all opscope exceptions."""


class UsageError(OpscopeError):
    """An option, a path or a query is invalid."""


class RunError(OpscopeError):
    """A directory is not a readable run, or the run lacks the requested data."""


class DumpError(RunError):
    """A dump file is damaged or ambiguous."""


class WatchpointError(OpscopeError):
    """Raised in the recorded program when a rule with the action `raise` matches. `hit` has the location."""

    def __init__(self, hit: Any) -> None:
        super().__init__(hit)
        self.hit = hit


def require_packages(feature: str, *packages: str) -> None:
    """Raise UsageError if any of the `packages` that `feature` needs is not installed."""
    if missing := [package for package in packages if importlib.util.find_spec(package) is None]:
        raise UsageError(f"{feature} needs a package. Install it with: pip install {' '.join(missing)}")


class TargetError(OpscopeError):
    """A runtime cannot load or run a model."""

    @classmethod
    @contextmanager
    def wrap_exceptions_as_target_error(cls, context: str) -> Iterator[None]:
        """Convert any exception in the block to a TargetError whose message starts with `context`.

        Runtimes raise many exception types with no common base class.
        """
        try:
            yield
        except TargetError:
            raise
        except Exception as error:
            plain_message = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
            lines = [
                line.strip() for line in plain_message.splitlines() if line.strip() and "Exception from" not in line
            ]
            raise cls(f"{context}: {' '.join(lines)[:1000]}") from error
