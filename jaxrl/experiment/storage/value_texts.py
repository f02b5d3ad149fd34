"""Data as short text that is the same in each process. Only numbers show, as text may be secret."""

import datetime
import enum
import hashlib
import numbers
import os
import re
import time
from typing import Any

import jax
import numpy as np

from jaxrl._helpers.checks import is_key

# The text of what is no setting, since it changes by itself: a counter, a log or the time.
VARIES = "varies"
_MOST_DEPTH, _WEEK = 40, 7 * 24 * 3600


def digest(content: Any) -> str:
    """Bytes, or anything with a `repr`, less any addresses in that."""
    if not isinstance(content, bytes):
        content = re.sub(r" at 0x[0-9a-fA-F]+", "", ascii(content)).encode()
    return "#" + hashlib.sha256(content).hexdigest()[:12]


def is_text(value: Any) -> bool:
    return isinstance(value, str | bytes | os.PathLike)


def text_of(value: Any, depth: int = 0) -> str | None:
    """A value's text; or None if it may hold code, or is a dict, whose entries count apart."""
    if isinstance(value, enum.Enum):
        return digest((value.name, value.value))
    if value is None or isinstance(value, numbers.Number | np.bool_):
        return VARIES if _is_of_this_process(str(value)) else str(value)
    if is_text(value) or isinstance(value, range | datetime.date | datetime.timedelta):
        return VARIES if _is_of_this_process(str(value)) else digest(str(value))
    if isinstance(value, tuple | list | set | frozenset) or (depth and isinstance(value, dict)):
        return _of_items(value, depth) if depth < _MOST_DEPTH else None
    if not hasattr(type(value), "__array__"):
        return None
    has_keys = isinstance(value, jax.Array) and is_key(value)
    array = np.asarray(jax.random.key_data(value) if has_keys else value)
    return digest(array.tolist() if array.dtype == object else array.tobytes())


def _of_items(items: Any, depth: int) -> str | None:
    texts = []
    for item in items.items() if isinstance(items, dict) else items:
        if (text := repr(item) if type(item) in (int, float) else text_of(item, depth + 1)) is None:
            return None
        texts.append(text)
    return digest(sorted(texts) if isinstance(items, set | frozenset) else texts)


def _is_of_this_process(text: str) -> bool:
    """Whether it has the time of this week or day, as a run's name may, or a temporary folder's."""
    stamps = map(int, re.findall(r"(?<![\d.])\d{10}(?!\d)", text))
    today = r"\D?".join([*time.strftime("%Y %m %d").split(), r"\d\d|\btmp\w{8}\b"])
    return any(0 <= time.time() - stamp < _WEEK for stamp in stamps) or bool(re.search(today, text))
