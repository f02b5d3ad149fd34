"""Importing optional packages."""

import importlib
from typing import Any


def need(module: str, purpose: str, extra: str) -> Any:
    """Imports a module, or says which of jaxrl's extras has it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} need {module.partition('.')[0]}: install jaxrl's `{extra}` extra, as with "
            f'`pip install ".[{extra}]"` in its folder'
        ) from error
