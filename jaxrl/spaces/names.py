"""The names of features and the labels of actions, as text."""

import numbers
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, cast

import numpy as np


def plain_name(name: Any) -> str:
    """A column's name, without the differences of case and spacing that people make."""
    return re.sub(r"[\s_-]+", "_", str(name).strip().casefold())


def label_of(value: Any) -> str:
    """A category or an action as text. A whole number reads the same as an integer or a float."""
    if isinstance(value, numbers.Real | np.bool_) and float(value).is_integer():
        return str(int(cast(Any, value)))
    return unicodedata.normalize("NFC", str(value).strip())


def natural(text: str) -> tuple[Any, ...]:
    """A key that sorts 2 before 10, and ignores case."""
    parts = re.split(r"(^-\d{1,100}|\d{1,100})", text.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], text


def listed(names: Sequence[str], most: int = 12) -> str:
    """The first names, and how many more there are."""
    more = f", and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
