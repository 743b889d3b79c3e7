"""`liftmq store`."""

import base64
import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import islice
from typing import Annotated

from cyclopts import App, Parameter

from liftmq import maintenance
from liftmq.cli.common.options import AT_LEAST_ONE, Assignments, ConfigFile, Data, Json
from liftmq.cli.common.output import counted, local_time, note, print_fields, print_json, print_json_line, say
from liftmq.cli.common.terminal import is_file, progress
from liftmq.client.errors import UsageError
from liftmq.config.load import Sources, load_broker
from liftmq.config.settings import BrokerSettings
from liftmq.protocol.message.record import Record
from liftmq.store.lifecycle.recovery import ProgressCallback
from liftmq.store.log.scanner import Damage

_PREVIEW = 60

app = App(
    name="store",
    help="""Look into, check and repair the store of a broker that is stopped.

For example:
  liftmq store inspect -c broker.conf
  liftmq store verify --data liftmq-data
  liftmq store dump --data liftmq-data --topic orders --json""",
)


@Parameter(name="*")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Place:
    """The options that name a store."""

    file: ConfigFile = None
    data: Data = None
    assignments: Assignments = ()

    def settings(self) -> BrokerSettings:
        if self.file is None and self.data is None:
            raise UsageError("name the store with --data FOLDER or --config FILE")
        return load_broker(Sources(file=self.file, data=self.data, assignments=self.assignments)).settings


_NOWHERE = Place()


@contextmanager
def _reading(shown: bool = True) -> Iterator[ProgressCallback]:
    """A progress bar for a pass over the commit log."""
    with progress("Reading the log, %", 100, shown=shown) as update:
        yield lambda done, total: update(100 * done // max(total, 1))


@app.command(sort_key=0)
def inspect(*, place: Place = _NOWHERE, json: Json = False) -> None:
    """Show what a store holds. For one of Apache RocketMQ's, that is what an import would take over.

    Nothing is written.

    Example: liftmq store inspect -c broker.conf
    """
    with _reading() as report, maintenance.stopped_store(place.settings(), report) as store:
        facts = store.describe(report)
    if json:
        print_json(facts)
    else:
        print_fields([(name.replace("_", " ").capitalize(), _short(value)) for name, value in facts.items()])


def _short(value: object) -> object:
    return len(value) if isinstance(value, list) else value


@app.command(sort_key=1)
def verify(*, place: Place = _NOWHERE, json: Json = False) -> int:
    """Check every record and every derived file against its checksum. Exits with 1 if any is damaged.

    Nothing is written.

    Example: liftmq store verify --data liftmq-data
    """
    with _reading() as report, maintenance.stopped_store(place.settings(), report) as store:
        found = store.audit().verify(report)
    is_damaged = bool(found.damaged_records or found.damaged_files)
    if json:
        print_json(dataclasses.asdict(found))
        return int(is_damaged)
    say(
        f"{counted(found.record_count, 'sound record')}, at log offsets {found.log_start} to {found.log_end}."
    )
    for offset in found.set_aside:
        say(f"The damaged record at log offset {offset} is already set aside.")
    if found.has_torn_end:
        say("The log ends in a torn write, which the next start will cut.")
    for offset in found.damaged_records:
        say(f"The record at log offset {offset} is damaged.")
    for path in found.damaged_files:
        say(f"{path} is missing or damaged.")
    if is_damaged:
        note("`liftmq store repair` sets damaged records aside and rebuilds the other files.")
    return int(is_damaged)


@app.command(sort_key=2)
def dump(
    *,
    topic: str | None = None,
    start: Annotated[int, Parameter(name="--from")] = 0,
    limit: Annotated[int | None, AT_LEAST_ONE] = None,
    place: Place = _NOWHERE,
    json: Json = False,
) -> int:
    """Print the log's records, a line each. Exits with 1 if it meets a damaged one.

    With --json, bodies and properties keep every byte, and a compressed body stays compressed.

    Example: liftmq store dump --data liftmq-data --topic orders --limit 10

    Args:
        topic: Only this topic's records.
        start: The log offset to start at.
        limit: Stop after this many records.
    """
    damaged = 0

    def wanted(found: Iterator[Record | Damage]) -> Iterator[Record]:
        nonlocal damaged
        for each in found:
            if isinstance(each, Record):
                if each.log_offset >= start and topic in (None, each.topic):
                    yield each
            elif each.offset >= start:
                damaged += 1
                note(f"The record at log offset {each.offset} is damaged, and is left out.")

    with (
        _reading(is_file(sys.stdout)) as report,
        maintenance.stopped_store(place.settings(), report) as store,
    ):
        for record in islice(wanted(store.audit().scan(report, start)), limit):
            if json:
                print_json_line(_as_json(record))
            else:
                place_in_queue = f"{record.topic}/{record.queue_id}@{record.queue_offset}"
                preview = record.body[:_PREVIEW].decode("utf-8", "replace")
                say(f"{record.log_offset}  {local_time(_stored_at(record))}  {place_in_queue}  {preview}")
    return int(damaged > 0)


def _stored_at(record: Record) -> datetime:
    return datetime.fromtimestamp(min(max(record.store_time_ms, 0) / 1000, 2**37), UTC)


def _as_json(record: Record) -> dict[str, object]:
    return {
        "log_offset": record.log_offset,
        "offset_id": record.offset_id(),
        "topic": record.topic,
        "queue": record.queue_id,
        "offset": record.queue_offset,
        "stored_at": _stored_at(record),
        "flag": record.flag,
        "sys_flag": record.sys_flag,
        "retries": record.reconsume_times,
        "properties": record.properties(),
        "properties_base64": base64.b64encode(record.encoded_properties).decode(),
        "body_base64": base64.b64encode(record.body).decode(),
    }


@app.command(sort_key=3)
def repair(*, place: Place = _NOWHERE, json: Json = False) -> None:
    """Rebuild the queues and the key index from the log, and set damaged records aside.

    No sound record is removed, and every message keeps its offset.

    Example: liftmq store repair --data liftmq-data
    """
    with _reading() as report:
        damaged = maintenance.repair(place.settings(), report)
    if json:
        print_json({"set_aside": damaged})
    else:
        say(
            f"Rebuilt the queues and the key index, with {counted(len(damaged), 'damaged record')} set aside."
        )
