"""The files that let Apache's broker open the store: settings and offsets, in its own forms."""

import contextlib
import struct
from typing import TYPE_CHECKING

import msgspec

from liftmq.broker.metadata import attributes
from liftmq.broker.migration import apache_files as apache
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.admin import GroupTable
from liftmq.protocol.bodies.pop import ModeSetting
from liftmq.protocol.bodies.routes import TopicTable
from liftmq.store.io.layout import file_name
from liftmq.store.io.lock import StoreLock

if TYPE_CHECKING:
    from liftmq.broker.broker import Broker

_TIMER_CHECKPOINT = "timercheck"


def write_apache_config(broker: "Broker", store_lock: StoreLock) -> None:
    """Whatever Apache's broker once parked counts as done: liftmq has taken it over."""
    queues = broker.store.queues
    levels = {queue.queue_id + 1: queue.end for queue in queues.of_topic(apache.LEVEL_TOPIC)}
    topics = {
        name: config
        for name, config in broker.topics.configs().items()
        if not broker.topics.is_built_in(name)
    }
    groups = {
        name: msgspec.structs.replace(config, attributes=attributes.plain(config.attributes))
        for name, config in broker.groups.table.items()
    }
    files = {
        apache.TOPICS_FILE: fastjson.encode(TopicTable(topics)),
        apache.GROUPS_FILE: fastjson.encode(GroupTable(groups)),
        apache.OFFSETS_FILE: fastjson.encode(apache.GroupOffsets(_offsets(broker), written_by="liftmq")),
        apache.MODES_FILE: fastjson.encode(_modes(broker)),
        apache.LEVELS_FILE: fastjson.encode({"offsetTable": levels}),
    }
    layout = store_lock.layout
    lmq_path = f"{layout.apache_config}/{apache.LMQ_OFFSETS_FILE}"
    if broker.settings.enable_lmq or any(store_lock.disk.exists(lmq_path + end) for end in ("", ".bak")):
        files[apache.LMQ_OFFSETS_FILE] = files[apache.OFFSETS_FILE]
    for queue in queues.of_topic(apache.TIMER_TOPIC):
        # The time read up to, the timer log's end, and the next queue offset here and on the master.
        checkpoint = struct.pack(">4q", broker.clock.now_ms(), 0, queue.end, queue.end)
        files[_TIMER_CHECKPOINT] = checkpoint.ljust(4096, b"\0")
    for only_place, folder in ((layout.apache_queues, layout.queues), (f"{layout.root}/index", layout.index)):
        if not store_lock.disk.is_within(folder, only_place):
            store_lock.disk.link(only_place, folder)
    store_lock.disk.ensure_folder(layout.apache_config)
    for name, data in files.items():
        store_lock.disk.replace_file(f"{store_lock.layout.apache_config}/{name}", data)


def _offsets(broker: "Broker") -> dict[str, dict[int, int]]:
    queues = broker.store.queues
    places = {(each.group, each.topic, each.queue_id): each.committed for each in broker.offsets.all()}
    for place, offset in broker.pop_retries.offsets_for_apache().items():
        places[place] = min(places.get(place, offset), offset)
    for queue in queues.all():
        if queue.topic in (apache.HALF_TOPIC, apache.OUTCOME_TOPIC):
            places[apache.TRANSACTION_GROUP, queue.topic, queue.queue_id] = queue.end
        elif queue.topic.startswith(apache.REVIVE_PREFIX):  # This group names the last that it has read.
            places[apache.REVIVE_GROUP, queue.topic, queue.queue_id] = queue.end - 1
    offsets: dict[str, dict[int, int]] = {}
    for (group, topic, queue_id), offset in places.items():
        if offset >= 0:
            offsets.setdefault(f"{topic}@{group}", {})[queue_id] = offset
    return offsets


def _modes(broker: "Broker") -> apache.Modes:
    modes = apache.Modes()
    for (group, topic), is_pop in broker.request_modes.table.items():
        setting = ModeSetting(topic, group, "POP" if is_pop else "PULL")
        modes.message_request_mode_map.setdefault(topic, {})[group] = setting
    return modes


def retire_apache_state(broker: "Broker", store_lock: StoreLock, log_end: int) -> None:
    """Keep a copy of Apache's settings, and remove what it derived from the log and liftmq does not use."""
    disk, layout = store_lock.disk, store_lock.layout
    backup = f"{layout.own}/{apache.KEPT_CONFIG_PREFIX}{file_name(log_end)}"
    disk.ensure_folder(backup)
    for name in apache.CONFIG_FILES:
        # A start that was cut short may have made the copy, and replaced the file since.
        if not disk.exists(f"{backup}/{name}"):
            with contextlib.suppress(FileNotFoundError):
                disk.replace_file(f"{backup}/{name}", disk.read_file(f"{layout.apache_config}/{name}"))
    for end in ("", ".bak"):
        disk.remove(f"{layout.apache_config}/{apache.ORDERED_POPS_FILE}{end}")
    write_apache_config(broker, store_lock)
    in_use = (*layout.folders(), layout.abort)
    wheels = [name for name in disk.names(layout.root) if name.partition(".")[0] == "timerwheel"]
    for name in (*wheels, "rocksdbstore", "timerlog", "consumequeue", "consumequeue_ext", "index", "abort"):
        path = f"{layout.root}/{name}"
        if not any(disk.is_within(used, path) for used in in_use):
            disk.remove(path)
    disk.sync_folder(layout.root)
