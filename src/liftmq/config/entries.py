"""`key=value` entries from a Java properties file or the command line, each with where it came from."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from liftmq.errors import LiftmqError

MAX_FILE_BYTES = 256 * 1024
COMMAND_LINE = "command line"


class ConfigError(LiftmqError):
    """The configuration is refused. The text names the place, the cause and what is allowed."""


@dataclass(frozen=True)
class Entry:
    """One setting as text. `origin` is where it was written, such as `broker.conf:12`."""

    key: str
    value: str = field(repr=False)  # may be a secret
    origin: str
    ends_in_escaped_space: bool = False  # It looks like a line that goes on, and is not.


def read_file(path: Path) -> list[Entry]:
    return parse_properties(read_text(path), str(path))


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the configuration file {path}: {error.strerror}.") from error
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {MAX_FILE_BYTES // 1024} KiB, too large for a configuration file.")
    # Comments may be in any encoding. A value with a replaced byte in it is refused when it is parsed.
    return data.decode("utf-8-sig", errors="replace")


def parse_properties(text: str, name: str) -> list[Entry]:
    import javaproperties

    if "\0" in text:
        raise ConfigError(f"{name} holds zero bytes, as UTF-16 text does. Save it as UTF-8.")
    entries = []
    line = 1
    try:
        for element in javaproperties.parse("\n".join(_lines(text))):
            if isinstance(element, javaproperties.KeyValue):
                source = element.source.rstrip("\n")
                is_escaped = source.endswith(" ") and _ends_in_escape(source.rstrip())
                entries.append(Entry(element.key, element.value.strip(), f"{name}:{line}", is_escaped))
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError as error:
        raise ConfigError(
            rf"{name}:{line}: \u must be followed by four hex digits. Write a backslash as \\."
        ) from error
    return entries


def parse_assignment(text: str) -> Entry:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ConfigError("A setting on the command line must be KEY=VALUE, such as listenPort=10911.")
    return Entry(key.strip(), value.strip(), COMMAND_LINE)


def _lines(text: str) -> Iterator[str]:
    """Java passes over an entry's first line if it holds only a backslash, so a comment can still follow."""
    is_joined = False
    for line in map(_tidy, re.split(r"\r\n?|\n", text)):
        if not is_joined and (line.lstrip() == "\\" or line.lstrip().startswith(("#", "!"))):
            yield ""
        else:
            is_joined = _ends_in_escape(line)
            yield line


def _ends_in_escape(text: str) -> bool:
    return (len(text) - len(text.rstrip("\\"))) % 2 == 1


def _tidy(line: str) -> str:
    """Text pasted from a web page brings no-break and zero-width spaces, which nobody can see.

    The end of the line is kept, since only a backslash that is its very last character joins the next on.
    """
    line = re.sub("[\u200b\ufeff]", "", re.sub("[\u200b\ufeff]$", " ", line))
    return re.sub(r"\s", " ", line)
