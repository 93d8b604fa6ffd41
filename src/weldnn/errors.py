"""The errors that weldnn raises."""

import contextlib
import errno
from collections.abc import Iterator
from typing import Any


def printable(text: str) -> str:
    """Names come from the model's author, and must not steer a terminal or forge a line of a log."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


class WeldError(Exception):
    """Base of every error that weldnn raises on purpose. Its text is one line."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InvalidModelError(WeldError):
    """The model is missing or damaged, or breaks the rules of its format."""


class NotAModelError(InvalidModelError):
    """The bytes cannot be parsed as a model: they are cut short, damaged, or another kind of file."""


class UnsupportedModelError(WeldError):
    """The model is valid, but needs something that weldnn or the listed backends lack."""


class InputError(WeldError):
    """An input or an option does not fit the model."""


class DeviceError(WeldError):
    """A device is missing, out of memory or lost, or could not build a kernel."""


class MissingPackageError(WeldError):
    """The cache lacks what was asked for, and a package that could make it is not installed."""

    @staticmethod
    def of(module: str) -> "MissingPackageError":
        package = module.partition(".")[0]
        return MissingPackageError(f"{'protobuf' if package == 'google' else package} is not installed")


class ShapeMismatch(InputError):
    """The sizes break a condition of the compiled code."""

    @staticmethod
    def where(message: str, sizes: dict[str, int]) -> "ShapeMismatch":
        return ShapeMismatch(
            f"{message}, where {', '.join(f'{name!r} = {size}' for name, size in sizes.items())}"
        )


class NeedsStaticShapes(UnsupportedModelError):
    """Compilation needs the values of free dimensions, so the runtime compiles for each that it meets.

    `sizes` are the expressions that must be known. Without any, all free dimensions are pinned.
    """

    def __init__(self, message: str, *sizes: Any) -> None:
        super().__init__(message)
        self.sizes = sizes


class NeedsInputValue(UnsupportedModelError):
    """An input's value decides the form of the graph, so the runtime compiles for each value it meets."""

    def __init__(self, name: str) -> None:
        super().__init__(f"the value of input {name!r} decides the form of the graph")
        self.name = name


@contextlib.contextmanager
def as_weld_errors() -> Iterator[None]:
    """A host process can then guard against any model with one `except`."""
    try:
        yield
    except WeldError:
        raise
    except ModuleNotFoundError as error:
        raise MissingPackageError.of(error.name or "a package") from error
    except RecursionError:
        raise UnsupportedModelError("the model is nested too deeply to compile") from None
    except Exception as error:
        if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
            raise DeviceError(f"out of memory while loading the model: {error}") from None
        summary = f"{type(error).__name__}: {error}".splitlines()[0]
        raise WeldError(f"a fault in weldnn stopped it from compiling this model ({summary})") from error
