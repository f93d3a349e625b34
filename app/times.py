"""Times as users type them, and as the API and CSV write them."""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo

from app.errors import Invalid

# People write year 1 or 9999 for "no limit", which no zone could then show.
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)
_AGO = re.compile(r"(\d{1,6})\s*([smhdw])", re.IGNORECASE)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def parse_time(text: str, field: str, zone: tzinfo = UTC, *, end_of_day: bool = False) -> datetime:
    """Read ISO 8601, a bare date, or an age such as `2h`. Without an offset it means `zone`."""
    try:
        if ago := _AGO.fullmatch(text):
            moment = datetime.now(UTC) - timedelta(**{_UNITS[ago[2].lower()]: int(ago[1])})
        elif len(text) <= len("2027-01-02"):
            moment = datetime.combine(date.fromisoformat(text), time.max if end_of_day else time())
        else:
            moment = datetime.fromisoformat(text.upper())
        moment = moment.replace(tzinfo=moment.tzinfo or zone)
        return min(max(moment, _EARLIEST), _LATEST).astimezone(UTC)
    except (ValueError, OverflowError):
        raise Invalid(
            f"{field}: {text[:40]!r} is not a time. Write 2027-01-02, 2027-01-02T15:04:05Z "
            "(in a URL, + is %2B), or an age such as 30m, 2h or 7d.",
            field=field,
        ) from None


def iso(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
