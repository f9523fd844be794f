"""Parses the timestamps of logs and spreadsheets, and refuses to guess at an ambiguous date."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any

from dateutil import parser as date_parser

from eval_pipeline.suite.traffic import DateOrder

_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = date(1899, 12, 30)
_TIME_OF_DAY = re.compile(
    r"[:T]?(?<![\d+])(\d\d?):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?(?:\s*([ap])\.?m\b\.?)?", re.IGNORECASE
)
_NUMERIC_DATE = re.compile(r"(?<![\d/.-])(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?!\d)")
_NUMBER = re.compile(r"\d+([.,]\d+)?")
# dateutil inverts the sign of GMT+2, and rejects JavaScript's zone name in parentheses.
_ZONE_DECORATION = re.compile(r"(?:GMT|UTC)(?=[+-]\d)|\(.*\)|\[.*\]")
# Hours from UTC. CST, BST and IST each name several zones, so they need `traffic.time_zone`.
_ZONE_OFFSETS = {
    "EST": -5,
    "EDT": -4,
    "CDT": -5,
    "MST": -7,
    "MDT": -6,
    "PST": -8,
    "PDT": -7,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "JST": 9,
    "AEST": 10,
    "AEDT": 11,
}
_MAX_CACHED_DATES = 10_000


class AmbiguousDateError(Exception):
    """The day and the month of a date could be either way round. The message says what to set."""


class TimestampParser:
    """Parses one source's timestamps. Those with no offset are in `zone`.

    With no `order`, the first ambiguous date makes it search `list_values()`, all timestamps of the
    source, for dates that show the order.
    """

    def __init__(
        self,
        zone: tzinfo,
        order: DateOrder | None = None,
        list_values: Callable[[], Iterable[Any]] = tuple,
    ) -> None:
        self.zone, self._order, self._list_values = zone, order, list_values
        self._midnights: dict[str, datetime] = {}

    def parse(self, value: Any) -> datetime:
        """Return `value` in UTC. Raises ValueError, which does not quote it, if it is no time."""
        try:
            timestamp = self._parse_value(value)
            if timestamp.tzinfo is None:
                timestamp = timestamp.replace(tzinfo=self.zone)
            timestamp = timestamp.astimezone(UTC)
        except ArithmeticError:
            raise ValueError("the timestamp is out of range") from None
        if not 2000 <= timestamp.year < 2200:
            raise ValueError("the timestamp is out of range")
        return timestamp

    def _parse_value(self, value: Any) -> datetime:
        if isinstance(value, str):
            if _NUMBER.fullmatch(value := value.strip()):
                return _convert_number(float(value.replace(",", ".")))
            try:
                return datetime.fromisoformat(value)
            except ValueError:
                return self._parse_text(value)
        if isinstance(value, datetime):
            return value
        if isinstance(value, date):
            return datetime.combine(value, time())
        if isinstance(value, int | float | Decimal):
            return _convert_number(float(value))
        raise ValueError("there is no timestamp")

    def _parse_text(self, text: str) -> datetime:
        """Parse the date of `text` once for each day, because dateutil takes 0.1 ms a call."""
        if not text:
            raise ValueError("there is no timestamp")
        if clock := _TIME_OF_DAY.search(text):
            text = f"{text[: clock.start()]} 00:00:00 {text[clock.end() :]}"
        if (midnight := self._midnights.get(text)) is None:
            if len(self._midnights) > _MAX_CACHED_DATES:
                self._midnights.clear()
            midnight = self._midnights[text] = self._parse_date(text)
        if not clock:
            return midnight
        hour, minute, second, fraction, meridiem = clock.groups("")
        return midnight.replace(
            hour=int(hour) % 12 + 12 * (meridiem in "pP") if meridiem else int(hour),
            minute=int(minute),
            second=int(second or 0),
            microsecond=int(fraction[:6].ljust(6, "0")),
        )

    def _parse_date(self, text: str) -> datetime:
        text = _ZONE_DECORATION.sub("", _NUMERIC_DATE.sub(self._format_iso_date, text[:100]))
        try:
            # The results differ if `text` lacks its year, month or day.
            first, second = (
                date_parser.parse(
                    text, default=datetime.combine(default, time()), tzinfos=self._resolve_zone
                )
                for default in (date(2000, 1, 1), date(2004, 3, 2))
            )
        except date_parser.ParserError:
            raise ValueError("the timestamp is not a date; write it as ISO 8601") from None
        if first != second:
            raise ValueError("the timestamp lacks its year, month or day")
        return first

    def _resolve_zone(self, name: str | None, offset_s: int | None) -> tzinfo | None:
        if offset_s is not None:
            return timezone(timedelta(seconds=offset_s))
        if name is None:
            return None
        for month in (1, 7):
            local = datetime(2026, month, 1, tzinfo=self.zone)
            if local.tzname() == name:
                return timezone(local.utcoffset() or timedelta())
        if name not in _ZONE_OFFSETS:
            raise ValueError("the timestamp's zone name is ambiguous; set traffic.time_zone")
        return timezone(timedelta(hours=_ZONE_OFFSETS[name]))

    def _format_iso_date(self, match: re.Match[str]) -> str:
        first, separator, second, year = match.groups()
        if separator == "-" and len(year) == 2:
            raise ValueError("the timestamp's year needs four digits")
        order = self._order or _detect_order(match)
        if order is None and int(first) != int(second):
            dates = (_NUMERIC_DATE.search(str(value)) for value in self._list_values())
            orders = {_detect_order(each) for each in dates if each} - {None}
            if len(orders) != 1:
                raise AmbiguousDateError(
                    f"the date {match[0]} is ambiguous: its day could be {int(first)} or "
                    f"{int(second)}. Set traffic.date_order to day_first or month_first, or write "
                    "dates as YYYY-MM-DD."
                )
            order = self._order = orders.pop()
        day, month = (first, second) if order == "day_first" else (second, first)
        if int(month) > 12:
            raise ValueError("the timestamp's month is above 12; check traffic.date_order")
        return f"{year if len(year) == 4 else '20' + year}-{month:0>2}-{day:0>2}"


def _detect_order(numeric_date: re.Match[str]) -> DateOrder | None:
    first, separator, second, _ = numeric_date.groups()
    if int(second) > 12:
        return "month_first" if int(first) <= 12 else None
    # Locales that write dates with dots put the day first.
    return "day_first" if int(first) > 12 or separator == "." else None


def _convert_number(number: float) -> datetime:
    """Return the time that `number` is: a spreadsheet's serial date, YYYYMMDD or a Unix time."""
    if number < 100_000:
        midnight = datetime.combine(_SPREADSHEET_EPOCH, time())
        return midnight + timedelta(seconds=round(number * 86_400))
    if 2e7 <= number < 2.2e7 or 2e13 <= number < 2.2e13:
        digits = f"{number:.0f}".ljust(14, "0")
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:]}")
    # Milliseconds, microseconds or nanoseconds. As seconds, 1e11 would be past the year 5000.
    divisor = next((unit for unit in (1, 1e3, 1e6) if number < 1e11 * unit), 1e9)
    return _UNIX_EPOCH + timedelta(seconds=number / divisor)
