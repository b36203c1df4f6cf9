"""Parse dates and periods in text as integer timestamps, of which only the order is used."""

import numpy as np
import polars as pl

from qforest.tables.cells import mask_cells

# A pattern for the start of a cell, its format, and the `DateOrder` that selects it. Separators are normalized to "-".
_DATE_FORMATS = (
    (r"^\d{4}-\d", "%Y-%m-%d", ""),
    (r"^\d\d?-\d", "%d-%m-%Y", "day-first"),
    (r"^\d\d?-\d", "%m-%d-%Y", "month-first"),
    (r"^\d\d-\d\d?-\d\d? ", "%Y-%m-%d", "year-first"),
    (r"^\d\d?-\D", "%d-%B-%Y", ""),
    (r"^\D+-\d\d?-", "%B-%d-%Y", ""),
)
_TIME_FORMATS = "%H:%M", "%H:%M:%S%.f", "%H:%M:%S%.f%#z", "%H:%M%#z", "%I:%M %p", "%I:%M:%S %p"
_YEAR_MICROSECONDS = 31_557_600 * 10**6
_CENTURY_MICROSECONDS = 100 * _YEAR_MICROSECONDS
_MAX_PLAUSIBLE_SPAN = 20 * _YEAR_MICROSECONDS  # days of the month that are misread as years span up to 30
_TIME_PATTERN = r"[T ,]+(\d\d?:\d\d.*?)(?: UTC)?$"
_ZONE_PATTERN = r"(Z|UTC|[+-]\d\d(:?\d\d)?)$"
_NONZERO_OFFSET_PATTERN = r":[\d. ]+[+-][0:]*[1-9]"


def parse_date_candidates(text: pl.Series, date_order: str | None = None) -> dict[str, pl.Series]:
    """Return the timestamps under each format that fits the first cell, by `DateOrder`. A cell that fails is null.

    If `date_order` is one of the candidates, only that one is returned.
    """
    dates = text.str.replace(_TIME_PATTERN, "").str.replace_all(r"[./, ]+", "-")
    times = text.str.extract(_TIME_PATTERN)
    datetimes = dates.str.replace(r"^(\D+)-(\d{4})$", "$1-1-$2") + " " + times.fill_null("0:00")
    if datetimes.str.contains(_NONZERO_OFFSET_PATTERN).any():  # then a time with no zone is ambiguous
        datetimes = mask_cells(datetimes, times.is_null() | text.str.contains(_ZONE_PATTERN))
    first = datetimes.drop_nulls().head(1)
    candidates = {
        order: _parse_datetimes(datetimes, date_format)
        for pattern, date_format, order in _DATE_FORMATS
        if first.str.contains(pattern).any() and not _parse_datetimes(first, date_format).has_nulls()
    }
    if date_order in candidates:
        return {date_order: candidates[date_order]}
    return _drop_implausible_candidates(candidates) or _parse_periods(text)


def _parse_datetimes(text: pl.Series, date_format: str) -> pl.Series:
    """Return microseconds since the epoch, using for each cell the first of `_TIME_FORMATS` that fits."""
    year_pattern = r"^()(\d\d-)" if date_format.startswith("%Y") else r"^(\w+-\w+-)(\d\d )"
    has_short_year, text = text.str.contains(year_pattern), text.str.replace(year_pattern, "${1}20${2}")
    times = pl.repeat(None, len(text), dtype=pl.Int64, eager=True)
    for time_format in _TIME_FORMATS:
        if times.null_count() > text.null_count():
            parsed = text.str.to_datetime(f"{date_format} {time_format}", time_unit="us", time_zone="UTC", strict=False)
            times = times.fill_null(parsed.to_physical())
    return _assign_centuries(times, has_short_year) if has_short_year.any() else times


def _assign_centuries(times: pl.Series, has_short_year: pl.Series) -> pl.Series:
    """Move the latest two-digit years, parsed as 20xx, to 19xx if that shortens the span, so that 99 precedes 00."""
    sorted_times = np.sort(times.drop_nulls().to_numpy())
    gaps = np.diff(sorted_times)
    if not len(gaps) or gaps.max() <= _CENTURY_MICROSECONDS - gaps.sum():
        return times
    return times - (has_short_year & (times > sorted_times[gaps.argmax()])).cast(pl.Int64) * _CENTURY_MICROSECONDS


def _drop_implausible_candidates(candidates: dict[str, pl.Series]) -> dict[str, pl.Series]:
    """If a two-digit year can be first or last, drop the candidates that span decades by parsing days as years."""
    if "year-first" not in candidates:
        return candidates
    complete = ((order, times) for order, times in candidates.items() if not times.has_nulls())
    return {order: times for order, times in complete if np.ptp(times.to_numpy()) < _MAX_PLAUSIBLE_SPAN} or candidates


def _parse_periods(text: pl.Series) -> dict[str, pl.Series]:
    """Parse "week 7", "2024-05", "2024-W07" or "2024Q1": constant text around a number, or a year and a number."""
    if text.str.replace_all(r"-?\d+", "0").str.to_lowercase().drop_nulls().n_unique() != 1:
        return {}
    year, period = text.str.extract_groups(r"^\D*(?:(\d{4})\D+)?(\d+)\D*$").struct.unnest().cast(pl.Int64, strict=False)
    signs = 1 - 2 * text.str.contains(r"^\D+ -\d").cast(pl.Int64)  # "day -2"
    return {"": year.fill_null(0) * 10**6 + signs * period}
