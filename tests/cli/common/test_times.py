import time
from datetime import UTC, datetime

import pytest

from liftmq import UsageError
from liftmq.cli.common.times import parse_duration, parse_position, parse_time

NOW = datetime(2026, 7, 1, 23, 0, tzinfo=UTC)  # 01:00 on 2 July in Berlin


@pytest.fixture(autouse=True)
def berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "0": 0,
        "500ms": 0.5,
        "30S": 30,
        " 5 min ": 300,
        "1h30m": 5400,
        "1.5h": 5400,
        "2 days 1 hour": 176_400,
    }.items(),
)
def test_durations(text, seconds):
    assert parse_duration("--delay", text) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("3", "needs a unit"),
        ("9999w", "10 years"),
        *((text, "not a duration") for text in ("5M", "1,5h", "1:30", "-5s", "1h30", "", "inf", "1s" * 5000)),
    ],
    ids=lambda value: value[:12],
)
def test_unclear_durations_are_refused(text, cause):
    with pytest.raises(UsageError, match=f"--delay .*{cause}"):
        parse_duration("--delay", text)


@pytest.mark.parametrize(
    ("text", "utc"),
    [
        ("2026-03-01", "2026-02-28 23:00"),
        ("2026-07-01 14:30", "2026-07-01 12:30"),
        ("2026/7/1 9:05", "2026-07-01 07:05"),
        ("2026-03-01T14:30:15.250Z", "2026-03-01 14:30:15.25"),
        ("2026-03-01 14:30 UTC", "2026-03-01 14:30"),
        ("2026-03-01T14:30+08:00", "2026-03-01 06:30"),
        ("2026-03-01 14:30:00 -0500", "2026-03-01 19:30"),
        ("2026-03-01#14:30:00:500", "2026-03-01 13:30:00.5"),
        ("2026-03-01 14:30:00,500", "2026-03-01 13:30:00.5"),
        ("2026-10-25 02:30+01:00", "2026-10-25 01:30"),
        ("today", "2026-07-01 22:00"),
        ("today 09:00 utc", "2026-07-01 09:00"),
        ("Yesterday 14:30", "2026-07-01 12:30"),
        ("tomorrow 9:00", "2026-07-03 07:00"),
        ("now", "2026-07-01 23:00"),
        ("2h", "2026-07-01 21:00"),
        ("2h ago", "2026-07-01 21:00"),
        ("1 hour 30 minutes ago", "2026-07-01 21:30"),
        ("in 30m", "2026-07-01 23:30"),
        ("@1772375400", "2026-03-01 14:30"),
        ("1772375400123", "2026-03-01 14:30:00.123"),
    ],
)
def test_times(text, utc):
    assert parse_time("--since", text, now=NOW) == datetime.fromisoformat(utc + "Z")


def test_a_bare_duration_looks_ahead_where_the_option_does():
    assert parse_time("--deliver-at", "30m", ahead=True, now=NOW) == NOW.replace(minute=30)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("01/02/2026", "day first or month first"),
        ("14:30", "names no day"),
        ("2026030114", "bare number"),
        ("2026-03-01 14:30 CST", "abbreviation"),
        ("2026-03-29 02:30", "clocks change"),
        ("2026-10-25 02:30", "clocks change"),
        ("2026-02-30", "is not a time"),
        ("0001-01-01", "is not a time"),
        ("2026-03-01 2:30 pm", "is not a time"),
        ("2026-03-01-08", "is not a time"),
        ("in 2h ago", "is not a time"),
        ("", "is not a time"),
    ],
)
def test_unclear_times_are_refused(text, cause):
    with pytest.raises(UsageError, match=f"--since .*{cause}"):
        parse_time("--since", text, now=NOW)


def test_positions():
    assert [parse_position("--to", text) for text in ("Earliest", "latest")] == ["earliest", "latest"]
    with pytest.raises(UsageError, match="takes earliest, latest or a time"):
        parse_position("--to", "beginning")
