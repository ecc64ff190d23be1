"""Times in any spelling or unit, as Unix seconds."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit

from mobility.kernels.arrays import FloatArray, IntArray
from mobility.tables.options import TIME_UNITS
from mobility.tables.time_zones import is_time_zone
from mobility.tables.values import (
    NUMBER_PATTERN,
    BadValueError,
    ParseContext,
    clean_text,
    keep_where,
    match_regex,
    parse_numbers,
    reject_ambiguous,
    take_head,
    to_mask,
    try_cast,
)
from mobility.tables.zero_copy import wrap_array

_TICKS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
# 1980 to 2100. Scaled to each unit, these ranges do not overlap, so a number in one of them has one reading.
_EARLIEST_S, _LATEST_S = 3.15e8, 4.1e9
# From here on, ten digits can also be a compact date such as 2024013108.
_COMPACT_DATES_FROM_S = 1.99e9
_UNIT_IN_NAME = re.compile(r"(?i)[_ (\[](ms|us|ns)[)\]]?$")
_COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_ZONE = r"(?i)(\dZ|UTC|GMT|[T ]\d[\d:.,]*( ?[AP]M)? ?(UTC|GMT)?[+-]\d\d?(:?\d\d)?)( \d{4})?$"
_NUMERIC_DATE = r"^(\d\d?)[-/.](\d\d?)[-/.](\d{4})"
_SHORT_YEAR = r"^(\d\d?[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ])(\d\d)($|[ ,T])"
_DATE_OR_CLOCK = re.compile(
    r"^\s*\d{1,4}[-/.](\d\d?|[A-Za-z]{3})[-/.]\d\d(\d\d)?($|[ T])|(^|[ T])\d\d?:\d\d($|[:. Z+-])"
    r"|^20\d{6}[T _]\d{4}|(19|20)\d\d:\d\d:\d\d:\d\d|^\d{4}[年년]"
)
_ANY_TIME = re.compile(
    _DATE_OR_CLOCK.pattern + r"|^1\d{9}(\d{3}){0,3}(\.\d+)?$|^20\d\d[01]\d[0-3]\d(\d{4}|\d{6}|\d{9})$"
)
_ID_NAME = re.compile(r"(?i)(id|no|nr|number|key|code|phone|node|edge)$")
_TIME_SAMPLE_ROWS = 25
_MAX_SPELLINGS = 6
_MAX_ZONES = 100
_INVALID_ZONE_REASON = (
    "in `time_zone` is not an IANA name or an offset like +08:00. Give --zone, or --columns time_zone=@none."
)
_FORMAT_HINT = "Give its spelling or unit with --time-format, such as '%d.%m.%Y %H:%M' or ms."
_ORDER_HINT = "Give --day-first or --month-first."
_NAIVE, _UTC, _SECONDS = pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.float64()
_NUMERIC_TYPE_IDS = {data_type.id for data_type in (pa.float64(), pa.int64(), pa.int32())}


def parse_times(column: pa.Array, context: ParseContext) -> pa.Array:
    """Sets `context.time_zone`. Raises AmbiguousValueError if an option must select the reading."""
    time_format, context.time_zone = context.options.time_format, "UTC"
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        context.time_zone = getattr(column.type, "tz", None)
        stamps = column.cast(_UTC if context.time_zone else _NAIVE, safe=False)
        seconds = _to_seconds(stamps) if context.time_zone else _localize_times(stamps, column, context)
    elif pa.types.is_duration(column.type):
        seconds = _to_seconds(column.cast(pa.duration("us"), safe=False))
    elif time_format not in (None, *TIME_UNITS):
        column = column.cast(pa.int64()) if pa.types.is_floating(column.type) else column
        seconds = _parse_text(column.cast(pa.string()), time_format, context)
    elif column.type == pa.string() or pa.types.is_time(column.type):
        column = column.cast(pa.string())
        head = clean_text(take_head(column)).drop_null()
        is_numeric = 2 * match_regex(pc.replace_substring(head, ",", "."), NUMBER_PATTERN).true_count > len(head)
        seconds = _parse_numeric(column, context) if is_numeric else _parse_text(column, None, context)
    else:
        seconds = _parse_numeric(column, context)
    context.time_zone = context.options.zone or context.time_zone
    implausible = np.abs(seconds) > 1e10
    # Python's `datetime` cannot hold every timestamp, so an error shows the seconds.
    shown = pa.array(seconds) if pa.types.is_temporal(column.type) else column
    context.require(~implausible, shown, f"is not a plausible time. {_FORMAT_HINT}")
    missing = implausible | np.isnan(seconds)
    return pa.array(seconds, mask=missing if missing.any() else None)


def convert_plain_times(column: pa.Array, input_name: str) -> tuple[pa.Array, str | None] | None:
    """The seconds and the zone that `parse_times` gives without options, or None if the values need its checks."""
    data_type = column.type
    if column.null_count or not len(column):
        return None
    if data_type.id in _NUMERIC_TYPE_IDS and not _UNIT_IN_NAME.search(input_name):
        values = column.to_numpy()
        ticks_per_second = _find_plain_unit(values)
        if ticks_per_second == 1 and data_type == _SECONDS:
            return column, "UTC"
        return (wrap_array(values / ticks_per_second, _SECONDS), "UTC") if ticks_per_second else None
    if data_type == pa.string():
        # Arrow's cast takes ISO 8601 only, and either all or none of it must have a zone.
        has_zone = re.search(r"[T ].*[Z+-]", column[0].as_py()[:40]) is not None
        if (stamps := try_cast(column, _UTC if has_zone else _NAIVE)) is None:
            return None
        times = convert_plain_times(stamps, input_name)
        return times and (times[0], _find_common_offset(column) if has_zone else None)
    if data_type.id == _NAIVE.id:
        values, zone = np.frombuffer(column.buffers()[1], np.int64, len(column), 8 * column.offset), data_type.tz
        seconds = values // 1000 / 1e6 if data_type.unit == "ns" else values / _TICKS_PER_SECOND[data_type.unit]
    elif pa.types.is_date32(data_type):
        seconds, zone = np.frombuffer(column.buffers()[1], np.int32, len(column), 4 * column.offset) * 86_400.0, None
    else:
        return None
    return (wrap_array(seconds, _SECONDS), zone) if _find_plain_unit(seconds) == 1 else None


@njit(cache=True)
def _find_plain_unit(values: FloatArray | IntArray) -> float:
    """The ticks per second of numbers for which `_parse_numeric` finds no other reading, or 0."""
    if np.all((values >= 0) & (values < 3600)):
        return 1.0
    for ticks in (1.0, 1e3, 1e6, 1e9):
        if np.all((values > _EARLIEST_S * ticks) & (values < _COMPACT_DATES_FROM_S * ticks)):
            return ticks
    return 0.0


def join_date(time: pa.Array, date: pa.Array, context: ParseContext) -> pa.Array:
    """Prefixes each time of day with its date. If `--time-format` describes only the time of day, it is consumed."""
    time_format = context.options.time_format
    if pa.types.is_timestamp(time.type) or time.null_count == len(time) or date.null_count == len(date):
        return time
    numbers = time if pa.types.is_duration(time.type) else try_cast(take_head(time), pa.float64())
    is_small_number = numbers is not None and (numbers is time or pc.max(numbers).as_py() < _EARLIEST_S)
    if is_small_number and time_format is None and numbers is not time:
        hint = "Give --time-format s, ms or %H%M%S, or --columns date=@none."
        reject_ambiguous(time.is_valid(), time, f"is a time of day in an unknown unit. {hint}")
    date = (date.cast(pa.date32()) if pa.types.is_timestamp(date.type) else date).cast(pa.string())
    if (is_small_number or "%H" in (time_format or "")) and not re.search("%[YyzZ]", time_format or ""):
        day_context = replace(context, relative_times=True, series_keys=[*context.series_keys, date], row_zones=None)
        day_context.options = replace(context.options, zone=None)
        seconds = parse_times(time, day_context).to_numpy(zero_copy_only=False)
        context.require(~(seconds >= 86_400) & ~(seconds < 0), time, "is not a time of day.")
        microseconds = pa.array(
            np.rint(np.where((seconds >= 0) & (seconds < 86_400), seconds, np.nan) * 1e6), from_pandas=True
        )
        time = microseconds.cast(pa.int64()).view(pa.time64("us"))
        context.options = replace(context.options, time_format=None)
    if not (time.type == pa.string() or pa.types.is_time(time.type) or (is_small_number and time_format)):
        return time
    time = time.cast(pa.string())
    is_time_of_day = match_regex(time, r"^\d{1,6}$|^\d\d?:\d\d")
    time = (
        pc.if_else(match_regex(time, r"^\d+$"), pc.utf8_lpad(time, 6, "0"), time)
        if "%H%M%S" in (time_format or "")
        else time
    )
    return pc.if_else(is_time_of_day, pc.binary_join_element_wise(date.fill_null(""), time, " "), time)


def find_day_orders(text: pa.Array) -> set[bool]:
    """The values of `day_first` that some date such as 31/01/2024 proves."""
    over_12 = r"(1[3-9]|2\d|3[01])"
    patterns = {True: rf"^\s*{over_12}[-/.]\d\d?[-/.]\d{{4}}", False: rf"^\s*\d\d?[-/.]{over_12}[-/.]\d{{4}}"}
    if not match_regex(take_head(text), r"^\s*\d\d?[-/.]\d\d?[-/.]").true_count:
        return set()
    return {day_first for day_first, pattern in patterns.items() if match_regex(text, pattern).true_count}


def is_time_column(column: pa.ChunkedArray, name: str) -> bool:
    """Whether most of a column's first values are dates, clock times or, unless it is named as an id, Unix times."""
    head = (column.drop_null() if column.null_count else column)[:_TIME_SAMPLE_ROWS]
    if pa.types.is_temporal(head.type):
        return len(head) > 0 and not pa.types.is_duration(head.type)
    if head.type.num_fields:
        return False
    pattern = _DATE_OR_CLOCK if _ID_NAME.search(name) else _ANY_TIME
    return 2 * sum(bool(pattern.search(str(value))) for value in head.to_pylist()) > len(head)


def _to_seconds(stamps: pa.Array) -> FloatArray:
    return stamps.view(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / 1e6


def _parse_numeric(column: pa.Array, context: ParseContext) -> FloatArray:
    if column.type == pa.string():
        rounded = match_regex(column[:200], r"^\d[.,]\d{0,7}[eE]\+?(09|1\d)$")
        if 2 * rounded.true_count > len(rounded):
            reject_ambiguous(rounded, column[:200], "is a time that has been rounded. Export it with all its digits.")
    numbers = parse_numbers(column, context).to_numpy(zero_copy_only=False)
    named_unit = _UNIT_IN_NAME.search(context.input_name)
    unit = context.options.time_format or (named_unit and named_unit[1].lower())
    if unit == "excel":
        milliseconds = pa.array(np.rint((numbers - 25_569) * 86_400_000).clip(-1e15, 1e15), from_pandas=True)
        return _localize_times(milliseconds.cast(pa.int64()).view(pa.timestamp("ms")).cast(_NAIVE), column, context)
    head = np.unique(numbers[np.isfinite(numbers)][:1000])
    if unit or not len(head):
        return numbers / _TICKS_PER_SECOND[unit or "s"]
    median = head[len(head) // 2]
    digits = f"{median:.0f}"
    if len(digits) in _COMPACT_FORMATS and "1900" <= digits < "2100" and median % 1 == 0:
        text = pa.array(numbers, from_pandas=True).cast(pa.int64(), safe=False).cast(pa.string())
        return _parse_text(text, _COMPACT_FORMATS[len(digits)], context)
    if alternative := _find_other_reading(head, context.relative_times):
        reject_ambiguous(pa.array(numbers == median), column, f"could be seconds or {alternative}.")
    if head[-1] < _LATEST_S and np.nanmax(numbers) < _LATEST_S:
        return numbers
    seconds = np.where(np.isnan(numbers) | (numbers < _LATEST_S), numbers, np.inf)
    for ticks in _TICKS_PER_SECOND.values():
        seconds = np.where((numbers >= _EARLIEST_S * ticks) & (numbers < _LATEST_S * ticks), numbers / ticks, seconds)
    return seconds


def _find_other_reading(numbers: FloatArray, relative_times: bool) -> str | None:
    """What the sorted, distinct `numbers` could plausibly be besides seconds."""
    median = numbers[len(numbers) // 2]
    # Seconds since midnight fall in this range too, but have few decimals.
    if 36_526 <= median < 51_136 and (not relative_times or np.any(np.round(numbers, 3) != numbers)):
        return "a spreadsheet's count of days. Give --time-format s or excel"
    if relative_times and median < _EARLIEST_S and len(numbers) >= 8 and np.median(np.diff(numbers)) >= 900:
        return "a smaller unit. Give --time-format s, ms, us or ns"
    # No count of seconds skips 60 to 99 of every hundred, unless its step is 50 or 100.
    is_clock = np.all((numbers % 100 < 60) & (numbers % 10_000 < 6000)) and len(np.unique(numbers % 100)) > 2
    if is_clock and median >= 10_000 and numbers[-1] < 240_000 and numbers[-1] // 100 > numbers[0] // 100:
        return "hours, minutes and seconds. Give --time-format s or %H%M%S"
    for time_format in ("%Y%m%d%H", "%y%m%d%H%M") if _COMPACT_DATES_FROM_S < median < _LATEST_S else ():
        if not _parse_with_format(pa.array(numbers.astype(np.int64)).cast(pa.string()), time_format).null_count:
            return f"a compact date. Give --time-format s or {time_format}"
    return None


def _parse_text(text: pa.Array, time_format: str | None, context: ParseContext) -> FloatArray:
    # Arrow is far faster than pandas, if all the text is ISO 8601 and all or none of it has a zone.
    for prepare in (lambda text: text, clean_text):
        text = prepare(text)
        if time_format is None and (stamps := try_cast(text, _NAIVE)) is not None:
            return _localize_times(stamps, text, context)
        if time_format is None and (stamps := try_cast(text, _UTC)) is not None:
            context.time_zone = _find_common_offset(text)
            return _to_seconds(stamps)
    if time_format is None:
        stamps = _parse_spellings(text, context.options.day_first)
    else:
        # An integer column has lost the leading zero of 083000.
        padded = pc.utf8_lpad(text, 6, "0") if time_format == "%H%M%S" else text
        stamps = _parse_with_format(padded, time_format)
        if not re.search("%[Yy]", time_format):
            stamps = _anchor_times_of_day(stamps, text, time_format, context)
        if stamps.null_count > text.null_count:
            stamps = pc.coalesce(stamps, _parse_with_format(keep_where(match_regex(text, r"^\d{4}-"), text), "ISO8601"))
    context.require(pc.or_(text.is_null(), stamps.is_valid()), text, f"cannot be read as a time. {_FORMAT_HINT}")
    has_zone = pc.is_valid(text) if re.search("%[zZ]", time_format or "") else match_regex(text, _ZONE)
    zoned, zoneless = pc.and_(has_zone, stamps.is_valid()), pc.and_not(stamps.is_valid(), has_zone)
    context.time_zone = _find_common_offset(text.filter(zoned))
    if not zoneless.true_count:
        return _to_seconds(stamps)
    if (
        not (context.options.zone or context.row_zones)
        and match_regex(text.filter(zoned), r"[+-](0[1-9]|1\d):?\d\d$").true_count
    ):
        reject_ambiguous(zoneless, text, "has no UTC offset, although other times have one. Give --zone.")
    return np.where(to_mask(zoned), _to_seconds(stamps), _localize_times(keep_where(zoneless, stamps), text, context))


def _find_common_offset(text: pa.Array) -> str:
    first = "".join((take_head(text) if text.null_count else text)[:1].to_pylist())
    offset = re.search(r"[T ].*(([+-]\d\d):?(\d\d)?)$", first)
    if offset is None or pc.ends_with(text, offset[1]).false_count or not offset[1].strip("+-0:"):
        return "UTC"
    return f"{offset[2]}:{offset[3] or '00'}"


def _parse_with_format(text: pa.Array, time_format: str) -> pa.Array:
    """UTC where the text has a zone, wall-clock time where it has none, and null where it does not match."""
    # pandas is slow to import, and ISO 8601 and numbers do not need it.
    import pandas as pd

    # pandas would read `now` and `today` from the system clock.
    values = keep_where(pc.invert(pc.utf8_is_alpha(text)), text).to_pandas()
    return pa.array(pd.to_datetime(values, format=time_format, utc=True, errors="coerce")).cast(_NAIVE, safe=False)


def _parse_spellings(text: pa.Array, day_first: bool | None) -> pa.Array:
    """Rewrites numeric dates with the year first, and lets pandas infer a format for each remaining spelling."""
    from pandas.tseries.api import guess_datetime_format

    if day_first is None:
        reject_ambiguous(match_regex(text, _SHORT_YEAR), text, f"has a two-digit year. {_ORDER_HINT}")
        orders = find_day_orders(text)
        day_first = True in orders
        if len(orders) != 1:
            day, month = (pc.replace_substring_regex(text, _NUMERIC_DATE, part) for part in (r"\1", r"\2"))
            reject_ambiguous(pc.not_equal(day, month), text, f"could have its day or month first. {_ORDER_HINT}")
    text = pc.replace_substring_regex(text, _SHORT_YEAR, r"\1<\2\3")
    text = pc.replace_substring(pc.replace_substring_regex(text, r"<([7-9])", r"19\1"), "<", "20")
    text = pc.replace_substring_regex(text, _NUMERIC_DATE, r"\3-\2-\1" if day_first else r"\3-\1-\2")
    text = keep_where(match_regex(text, r"^.{0,40}\d{4}.{0,40}$"), text)
    stamps = _parse_with_format(keep_where(match_regex(text, r"^\d{4}\D?\d"), text), "ISO8601")
    for _ in range(_MAX_SPELLINGS):
        text = keep_where(stamps.is_null(), text)
        if not (remaining := text.drop_null()):
            break
        example = remaining[len(remaining) // 2]
        with warnings.catch_warnings(action="ignore"):
            # pandas infers a 12-hour format only from a morning hour.
            inferred = guess_datetime_format(re.sub(r"(?i)\b\d\d?(:[\d:.]+ ?)[AP]M", r"01\1AM", example.as_py())) or ""
        # `May` is both a full and an abbreviated month name.
        for time_format in {inferred, inferred.replace("%B", "%b")} if re.search(r"%Y.*%m.*%d|%[bB]", inferred) else ():
            stamps = pc.coalesce(stamps, _parse_with_format(text, time_format)) if "%d" in time_format else stamps
        text = keep_where(pc.not_equal(text, example), text)
    return stamps


def _anchor_times_of_day(stamps: pa.Array, text: pa.Array, time_format: str, context: ParseContext) -> pa.Array:
    """Moves times that have no date from strptime's 1900 to 1970, where they only order and space fixes."""
    if not context.relative_times or re.search("%[djmbB]", time_format):
        reject_ambiguous(stamps.is_valid(), text, "has no year. Add a `date` column, or the year to each time.")
    order = np.lexsort([np.arange(len(text)), *_encode_keys(context)])
    midnight = np.abs(np.diff(_to_seconds(stamps)[order])) > 23 * 3600
    for codes in _encode_keys(context):
        midnight &= np.diff(codes[order]) == 0
    reject_ambiguous(pa.array(midnight), text.take(order[1:]), "lies across midnight. Add a `date` column.")
    return pc.add(stamps, pa.scalar(2_208_988_800, pa.duration("s")))


def _encode_keys(context: ParseContext) -> list[FloatArray]:
    return [keys.dictionary_encode(null_encoding="encode").indices.to_numpy() for keys in context.series_keys]


def _localize_times(stamps: pa.Array, values: pa.Array, context: ParseContext) -> FloatArray:
    """The instants at which clocks showed `stamps`, in `options.zone` or else each row's zone, or else as if in UTC."""
    if context.options.zone is not None:
        context.time_zone = context.options.zone
        return _localize_in_zone(stamps, context.options.zone, values, context)
    seconds, zones, context.time_zone = _to_seconds(stamps), context.row_zones, None
    if zones is None:
        return seconds
    distinct = zones.drop_null().unique().to_pylist()
    if len(distinct) > _MAX_ZONES:
        raise BadValueError(f"its rows name over {_MAX_ZONES} time zones. Write each time with its UTC offset.")
    context.require(pc.or_(zones.is_valid(), stamps.is_null()), values, "has no `time_zone`, although others have.")
    seconds[:] = np.nan
    for zone in distinct:
        is_in_zone = pc.equal(zones, zone)
        if not is_time_zone(zone):
            reject_ambiguous(is_in_zone, zones, _INVALID_ZONE_REASON)
        seconds = np.fmax(seconds, _localize_in_zone(keep_where(is_in_zone, stamps), zone, values, context))
    context.time_zone = distinct[0] if len(distinct) == 1 else "UTC"
    return seconds


def _localize_in_zone(stamps: pa.Array, zone: str, values: pa.Array, context: ParseContext) -> FloatArray:
    early, late = (
        _to_seconds(pc.assume_timezone(stamps, zone, ambiguous=side, nonexistent=side))
        for side in ("earliest", "latest")
    )
    seconds, repeated = np.where(late > early, np.nan, early), late - early > 1
    if repeated.any():
        days = (early - early[repeated][0] + 43_200) // 86_400
        rows = np.flatnonzero(np.isin(days, days[repeated]))
        keys = np.stack([days, *_encode_keys(context)])[:, rows]
        order = np.lexsort(keys)
        for series in np.split(rows[order], np.flatnonzero(np.diff(keys[:, order]).any(axis=0)) + 1):
            inside = series[repeated[series]]
            if len(inside):
                seconds[inside] = _resolve_repeated_hour(early[series], late[series])[repeated[series]]
    reason = f"was skipped or occurred twice when the clocks changed in {zone}. Add its UTC offset."
    context.require(np.isnan(seconds) == np.isnan(early), values, reason)
    return seconds


def _resolve_repeated_hour(early: FloatArray, late: FloatArray) -> FloatArray:
    """Chooses between the two readings of each time of one series by row order. NaN if the order does not decide."""
    if np.sign(np.diff(early)).sum() < 0:
        return _resolve_repeated_hour(early[::-1], late[::-1])[::-1]
    first, *_, last = np.flatnonzero(late - early > 1).repeat(2)
    setbacks = np.flatnonzero(np.diff(early) < 0)
    if len(setbacks) == 1 and early[setbacks[0]] - early[setbacks[0] + 1] > (late - early)[first] / 2:
        return np.where(np.arange(len(early)) <= setbacks[0], early, late)
    starts_before = first > 0 and early[first] - early[first - 1] < 900
    ends_after = last + 1 < len(early) and early[last + 1] - late[last] < 900
    if len(setbacks) or starts_before == ends_after:
        return np.full(len(early), np.nan)
    return early if starts_before else late
