"""Telling an error inside a user's env from one of jaxrl's own."""

from collections.abc import Callable
from typing import Any

_NOTE = "This was raised inside the env."


def call_env(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls an env's method or maker. What it raises goes on unchanged, but for a note."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        blame_env(error)
        raise


def blame_env(error: Exception) -> Exception:
    """Returns the error, with that note."""
    if not raised_by_env(error):
        error.add_note(_NOTE)
    return error


def raised_by_env(error: BaseException | None) -> bool:
    """Whether an error has that note."""
    return _NOTE in getattr(error, "__notes__", ())
