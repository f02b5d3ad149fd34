"""A table's columns as numbers, flags, labels and lists. Errors name the cell."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from jaxrl.data.files.tables.table import Table, is_list, is_text, trimmed
from jaxrl.spaces import label_of, natural

_MISSING = pa.array(["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"], pa.large_string())
# Among numbers, these stand for a blank too.
_DASHES = pa.array(["-", "--", "---", "—", "–", "?", "."], pa.large_string())
_TRUE, _FALSE = ("true", "yes", "t", "y"), ("false", "no", "f", "n")
_NUMBER = r"^[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|infinity)$"
_COULD_BE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    r"(?i)^(\d\d?[/.-]\d\d?[/.-]\d{4}|\d\d?/\d\d?/\d\d|\d{4}[/.]\d\d?[/.]\d\d?"
    rf"|\d\d?[ -]{_MONTH},?[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ ,T]|$)"
)
# Numbers as they are displayed: with grouped digits, a currency, a percent sign or brackets.
_DISPLAYED = r"^[(+\-−']*[$€£]?[ \x{a0}]?-?\d[\d.,'’ \x{a0}\x{202f}]*(e[+-]?\d+)?[%$€£)-]?$"


def numbers(table: Table, name: str, hint: str = "") -> NDArray[np.float64]:
    """A column of numbers, with NaN for its blanks. True is 1 and false is 0."""
    array = table.columns[name]
    if is_text(array):
        try:
            parsed = array.cast(pa.float64())
        except pa.ArrowInvalid:
            array = _plain(array)
            wrong = pc.invert(pc.match_substring_regex(array, _NUMBER)).fill_null(False)
            table.refuse(name, wrong, f"which is not a plain number{hint}")
            parsed = pc.utf8_ltrim(pc.replace_substring(array, ",", "."), "+").cast(pa.float64())
            _note_mark(table, name, array, ",")
        _note_mark(table, name, array, ".")
        array = parsed
    elif is_list(array) or pa.types.is_temporal(array.type) or "binary" in str(array.type):
        table.refuse(name, array.is_valid(), "which is not a number")
    values = np.asarray(array.cast(pa.float64(), safe=False).fill_null(np.nan))
    table.refuse(name, np.abs(values) > np.finfo(np.float32).max, "which float32 cannot hold")
    return values


def required(table: Table, name: str) -> NDArray[np.float64]:
    """A column of numbers with no blanks."""
    values = numbers(table, name)
    table.refuse(name, np.isnan(values), "but every row needs one")
    return values


def blanks(table: Table, name: str) -> NDArray[np.bool_]:
    """The blank cells. Among numbers, so is a dash or a word such as NaN."""
    array = table.columns[name]
    if is_text(array) and is_numeric(array) and _has_digits(array):
        array = _without_dashes(without_missing(array))
    return np.asarray(array.is_null(nan_is_null=True))


def flags(table: Table, name: str) -> NDArray[np.bool_]:
    """A column of true and false. A blank is false."""
    values = np.nan_to_num(numbers(table, name))
    table.refuse(name, (values != 0) & (values != 1), "which is neither true nor false")
    return values == 1


def positions(table: Table, name: str) -> tuple[NDArray[Any], float]:
    """A column that gives an order, exactly; and how much of it makes a unit, such as a second."""
    array = table.columns[name]
    table.refuse(name, array.is_null(), "but every row needs one")
    if is_time(array):
        for zone in (None, "UTC"):
            try:
                return np.asarray(array.cast(pa.timestamp("ns", zone)).cast(pa.int64())), 1e9
            except pa.ArrowException:
                continue
        raise ValueError(f"{table.cell(name, 0)}, but not all its times are in that ISO form")
    try:
        return np.asarray(array.cast(pa.int64())), 1
    except pa.ArrowException:
        return required(table, name), 1


def labels(table: Table, name: str) -> tuple[NDArray[np.int64], list[str]]:
    """A column's distinct labels in order, and each row's position among them; −1 for a blank."""
    if is_list(array := table.columns[name]):
        table.refuse(name, array.is_valid(), "which is not a label")
    return encoded(array)


def encoded(array: Any) -> tuple[NDArray[np.int64], list[str]]:
    """See `labels`."""
    if pa.types.is_floating(array.type):
        array = pc.if_else(pc.is_nan(array), None, array)
    if array.null_count == len(array):
        return np.full(len(array), -1), []
    array = array.dictionary_encode()
    found = list(map(label, array.dictionary.to_pylist()))
    ordered = sorted(set(found), key=natural)
    places = {text: i for i, text in enumerate(ordered)}
    codes = np.array([*map(places.__getitem__, found), -1])
    return codes[np.asarray(array.indices.fill_null(-1))], ordered


def label(value: Any) -> str:
    """One label. A whole number that was saved as a float, such as 3.0, is that number."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", label_of(value))


def lists(table: Table, name: str) -> tuple[Any, NDArray[np.int64]]:
    """All entries of a column of lists, and each list's length. Text is split at , ; or |."""
    array = table.columns[name]
    if not is_list(array):
        array = pc.split_pattern_regex(array.cast(pa.large_string()), "[,;|]")
    entries = array.flatten()
    if entries.type in (pa.string(), pa.large_string(), pa.string_view()):
        entries = trimmed(entries)
    return entries, np.asarray(pc.list_value_length(array).fill_null(0), np.int64)


def without_missing(array: Any) -> Any:
    """Text, with words such as NA and null as blanks."""
    return pc.if_else(pc.is_in(pc.utf8_lower(array), _MISSING), None, array)


def dtype(table: Table, name: str) -> str:
    """What pandas would make of a column, if that is "bool", "int64" or "float64"; or nothing."""
    if not is_text(array := table.columns[name]):
        kinds = {"bool": pa.types.is_boolean, "int64": pa.types.is_integer}
        kinds["float64"] = pa.types.is_floating
        return next((kind for kind, fits in kinds.items() if fits(array.type)), "")
    patterns = {"bool": r"(?i)^(true|false)$", "int64": r"^(0|-?[1-9]\d{0,17})$"}
    patterns["float64"] = r"^-?(0|[1-9]\d*)(\.\d+)?$"
    fits = (k for k, x in patterns.items() if not pc.match_substring_regex(array, x).false_count)
    return "" if table.is_typed else next(fits, "")


def flag_words(table: Table, name: str) -> list[str]:
    """In a column of words such as no and yes, the commonest for each of the two."""
    if not is_text(array := table.columns[name]) or _has_digits(array):
        return []
    words, counts = array.value_counts().flatten()
    words = words.take(np.argsort(np.asarray(counts)))
    commonest = dict(zip(_plain(words).to_pylist(), words.to_pylist(), strict=True))
    return [commonest.get(digit, "") for digit in "01"]


def is_time(array: Any) -> bool:
    """Whether a column holds dates or times."""
    if is_text(array):
        return bool(pc.all(pc.match_substring_regex(array, r"^\d{4}-\d\d-\d\d")).as_py())
    return bool(pa.types.is_temporal(array.type))


def is_date(array: Any) -> bool:
    """Like `is_time`, in any common spelling, though that may not tell the day from the month."""
    return is_time(array) or (
        is_text(array) and not pc.match_substring_regex(array, _DATE).false_count
    )


def is_numeric(array: Any) -> bool:
    """Whether most of a column is numbers, so that the rest are mistakes rather than labels."""
    if not is_text(array):
        return True
    sample = array.drop_null()
    sample = sample.take(np.arange(0, len(sample), max(len(sample) // 10_000, 1)))
    looks = pc.match_substring_regex(_plain(sample), f"{_DISPLAYED}|{_NUMBER}")
    if _has_digits(sample):
        return bool(looks.true_count >= looks.false_count)
    # Words alone are flags only if all of them are, and cannot as well be codes for other things.
    words = set(sample.unique().to_pylist())
    letters = {word.lower() for word in words} & set("tfyn")
    are_codes = words == {"NA", "NO"} or not (letters <= set("tf") or letters <= set("yn"))
    return not (looks.false_count or are_codes)


def is_code(array: Any) -> bool:
    """Whether a column is digits with leading zeros, as postcodes are and amounts are not."""
    if not is_text(array) or not pc.match_substring_regex(array, r"^0\d+$").true_count:
        return False
    return not pc.match_substring_regex(_plain(array), r"^\d+$").false_count


def check_marks(table: Table) -> None:
    """Refuses marks in numbers unless they are surely decimal ones."""
    if "," not in table.marks:
        if table.semicolons and table.marks.get(".", ("", False))[1]:
            raise ValueError(
                f"{table.marks['.'][0]}, which between semicolons may have a thousands separator; "
                "remove those, or if it is a decimal point, part the cells with commas"
            )
        return
    cell, is_unsure = table.marks[","]
    if "." in table.marks:
        raise ValueError(
            f"{cell}, but {table.marks['.'][0]}; use one decimal mark, and no thousands separator"
        )
    if is_unsure:
        raise ValueError(
            f"{cell}, which may have a decimal comma or a thousands separator; use a decimal "
            "point, and no thousands separator"
        )


def _has_digits(array: Any) -> bool:
    return bool(pc.match_substring_regex(array, r"\d").true_count)


def _without_dashes(array: Any) -> Any:
    return pc.if_else(pc.is_in(array, _DASHES), None, array)


def _plain(array: Any) -> Any:
    """Text in lower case, with words for missing as null, and those for flags as digits."""
    array = _without_dashes(pc.replace_substring(pc.utf8_lower(without_missing(array)), "−", "-"))
    # A single letter stands for a flag only in a column of nothing else.
    words = pa.array(_TRUE + _FALSE, pa.large_string())
    count = len(_TRUE) if pc.is_in(array.drop_null(), words).false_count == 0 else 1
    for options, digit in ((_TRUE, "1"), (_FALSE, "0")):
        array = pc.if_else(pc.is_in(array, pa.array(options[:count], array.type)), digit, array)
    return array


def _note_mark(table: Table, name: str, array: Any, mark: str) -> None:
    if mark in table.marks and not table.marks[mark][1]:
        return
    has_mark = pc.match_substring(array, mark).fill_null(False)
    if has_mark.true_count:
        unsure = pc.all(pc.match_substring_regex(array.filter(has_mark), _COULD_BE_THOUSANDS))
        table.marks[mark] = table.cell(name, np.asarray(has_mark).argmax()), unsure.as_py()
