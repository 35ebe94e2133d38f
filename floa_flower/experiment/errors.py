"""Failures that the user can fix, shown as one message with only the traceback frames of the user's own code."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

# This package and its dependencies. Any other package, installed or not, counts as the user's code.
_LIBRARIES = (
    *("floa_flower", "flwr", "torch", "torchvision", "numpy", "scipy", "sklearn", "pandas", "matplotlib", "PIL"),
    *("hydra", "omegaconf", "antlr4", "yaml", "optuna", "sqlalchemy", "alembic", "threadpoolctl", "tqdm"),
)


class RunError(Exception):
    """An error that the user can fix, such as an invalid setting. Its message gives the cause."""


def format_error(error: BaseException) -> str:
    """Return the message of `error`, followed by the traceback frames of the user's code if there are any."""
    return str(error) if isinstance(error, RunError) else f"{error}{format_user_frames(error)}"


def format_user_frames(error: BaseException) -> str:
    """Format the part of a traceback that is in the user's code, as text that can pass between processes.

    Args:
        error: an exception. The exceptions that it was raised from are included.

    Returns:
        A traceback that starts with a newline, or "" if no frame is the user's.
    """
    chain, text = [error], ""
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    for exception in reversed(chain):
        frames = [entry for entry in traceback.walk_tb(exception.__traceback__) if _is_user_frame(entry[0])]
        if frames:
            lines = "".join(traceback.StackSummary.extract(frames).format())
            summary = f"{type(exception).__name__}: {exception}".splitlines()[0].removesuffix(": ")
            text += f"\nTraceback of your code (most recent call last):\n{lines}{summary}"
    return text


def _is_user_frame(frame: FrameType) -> bool:
    package, filename = str(frame.f_globals.get("__name__")).partition(".")[0], frame.f_code.co_filename
    if package in sys.stdlib_module_names:  # A user's module may have the same name.
        return not (filename.startswith("<") or Path(filename).is_relative_to(sysconfig.get_path("stdlib")))
    return package not in _LIBRARIES and not filename.startswith("<frozen")


@contextmanager
def wrap_errors(subject: str) -> Iterator[None]:
    """Convert any exception in the block to a RunError whose message starts with `subject`."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        cause: BaseException = error
        while type(cause).__module__.startswith("hydra") and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, RunError):
            raise cause from None
        if isinstance(cause, ImportError) and cause is not error:
            raise RunError(f"{subject}: {str(error).splitlines()[0]} ({cause}){format_user_frames(cause)}") from error
        raise RunError(f"{subject}: {format_error(cause)}") from error


@contextmanager
def preserve_interrupt() -> Iterator[None]:
    """Raise KeyboardInterrupt if cleanup code in the block has replaced one with another exception."""
    # For example, `np.savez` raises ValueError when it closes an archive in which an interrupt left a member open.
    outer_error = sys.exception()
    try:
        yield
    except Exception as error:
        context = error.__context__
        while isinstance(context, Exception) and context is not outer_error:
            context = context.__context__
        if isinstance(context, KeyboardInterrupt) and context is not outer_error:
            raise KeyboardInterrupt from error
        raise


@contextmanager
def exit_on_run_error() -> Iterator[None]:
    """Exit with a message and status 1 on RunError or OSError, and with status 130 on Ctrl-C."""
    try:
        yield
    except (RunError, OSError) as error:
        sys.exit(f"floa: {format_error(error)}")
    except KeyboardInterrupt:
        sys.exit(130)
