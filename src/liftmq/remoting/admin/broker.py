"""Administration requests about the broker itself and its topics."""

from typing import Final

import javaproperties

from liftmq.broker.consume.held_pulls import HeldPulls
from liftmq.broker.insight import stats
from liftmq.broker.insight.view import BrokerView
from liftmq.config.settings import effective_settings
from liftmq.protocol.bodies import fastjson
from liftmq.protocol.bodies.admin import Rate, Rates
from liftmq.protocol.bodies.common import DataVersion
from liftmq.protocol.bodies.routes import KeyValues, TopicList
from liftmq.protocol.codes import PROTOCOL_VERSION, PROTOCOL_VERSION_NAME, Request, Status
from liftmq.protocol.errors import Refusal, quoted
from liftmq.protocol.message.record import Record
from liftmq.protocol.remoting.command import Command
from liftmq.remoting.connection import Connection, Handler
from liftmq.remoting.replies import json_reply
from liftmq.version import VERSION, build_kind

# mqadmin prints these. Requests are handled as they are read, with no queue or lock to wait at.
_NO_WAITING: Final = (
    *("sendThreadPoolQueueSize", "sendThreadPoolQueueHeadWaitTimeMills"),
    *("pullThreadPoolQueueSize", "pullThreadPoolQueueHeadWaitTimeMills"),
    *("pageCacheLockTimeMills", "timerOffsetBehind"),
)


class BrokerAdminRequests:
    """Settings, status and rates, under the names that mqadmin prints."""

    def __init__(self, view: BrokerView, held_pulls: HeldPulls) -> None:
        self._view = view
        self._held_pulls = held_pulls

    def handlers(self) -> dict[int, Handler]:
        return {
            Request.GET_BROKER_CONFIG: self.settings,
            Request.UPDATE_BROKER_CONFIG: self.change_settings,
            Request.GET_BROKER_RUNTIME_INFO: self.status,
            Request.VIEW_BROKER_STATS_DATA: self.rates,
            Request.GET_SYSTEM_TOPIC_LIST_FROM_BROKER: self.system_topics,
            Request.GET_TOPIC_CONFIG: self.topic,
        }

    def settings(self, connection: Connection, request: Command) -> Command:
        text = javaproperties.dumps(effective_settings(self._view.settings), timestamp=False, sort_keys=True)
        version = fastjson.encode(DataVersion(timestamp=self._view.stats.started_ms)).decode()
        return request.reply({"version": version}, text.encode())

    def change_settings(self, connection: Connection, request: Command) -> Command:
        raise Refusal(Status.NO_PERMISSION, "no request can change a setting: edit broker.conf and restart")

    def status(self, connection: Connection, request: Command) -> Command:
        view, store = self._view, self._view.store
        figures: dict[str, object] = {
            **dict.fromkeys(_NO_WAITING, 0),
            **self._traffic(),
            **view.replication().runtime_info(),
            "brokerVersion": PROTOCOL_VERSION,
            "brokerVersionDesc": PROTOCOL_VERSION_NAME,
            "liftmqVersion": f"{VERSION} ({build_kind()})",
            "brokerActive": "true",
            "bootTimestamp": view.stats.started_ms,
            "commitLogMinOffset": store.log.start,
            "commitLogMaxOffset": store.log.end,
            "commitLogDiskRatio": f"{view.disk_used_percent() / 100:.4f}",
            "remainHowManyDataToFlush": f"{store.log.end - store.log.flushed} B",
            "timerCongestNum": view.timers.pending_count,
            "timerReadBehind": view.timers.lateness_ms() // 1000,
            "pendingTransactions": len(view.transactions.pending),
            "heldPulls": self._held_pulls.held_count,
            "damagedRecords": len(store.damaged),
            "topics": len(view.topics.table),
            "subscriptionGroups": len(view.groups.table),
        }
        if (first := store.log.record_at(store.log.start)) is not None:
            figures["earliestMessageTimeStamp"] = Record(first).store_time_ms
        if problem := store.failure() or store.disk_problem:
            figures["storeProblem"] = problem
        return json_reply(request, KeyValues({name: str(value) for name, value in figures.items()}))

    def _traffic(self) -> dict[str, object]:
        sampled = self._view.stats
        sampled.refresh()

        def rates(name: str, *windows: stats.Window) -> str:
            return " ".join(
                f"{sampled.totals[name].read(sampled.uptime_ms, each)[1]:.2f}" for each in windows
            )

        recent = (stats.TEN_SECONDS, stats.MINUTE, stats.TEN_MINUTES)
        figures: dict[str, object] = {
            "putTps": rates(stats.TOPIC_PUT_NUMS, *recent),
            "getTransferredTps": rates(stats.GROUP_GET_NUMS, *recent),
            "getTransferedTps": rates(stats.GROUP_GET_NUMS, *recent),  # as mqadmin 4.x spells it
            "timerEnqueueTps": rates(stats.TIMERS_SET, stats.TEN_SECONDS),
            "timerDequeueTps": rates(stats.TIMERS_FIRED, stats.TEN_SECONDS),
            "putMessageSizeTotal": sampled.totals[stats.TOPIC_PUT_SIZE].total,
        }
        for direction, name in (("Put", stats.TOPIC_PUT_NUMS), ("Get", stats.GROUP_GET_NUMS)):
            figures[f"msg{direction}TotalYesterdayMorning"] = sampled.yesterday_morning[name]
            figures[f"msg{direction}TotalTodayMorning"] = sampled.this_morning[name]
            figures[f"msg{direction}TotalTodayNow"] = sampled.totals[name].total
        return figures

    def rates(self, connection: Connection, request: Command) -> Command:
        name, key = request.text("statsName"), request.text("statsKey")
        sampled = self._view.stats
        sampled.refresh()
        meter = sampled.meter(name, key)
        if meter is None:
            raise Refusal(Status.SYSTEM_ERROR, f"there are no figures for {quoted(name)} of {quoted(key)}")
        spans = (Rate(*meter.read(sampled.uptime_ms, each)) for each in (stats.MINUTE, stats.HOUR, stats.DAY))
        return json_reply(request, Rates(*spans))

    def system_topics(self, connection: Connection, request: Command) -> Command:
        return json_reply(request, TopicList(self._view.topics.built_in()))

    def topic(self, connection: Connection, request: Command) -> Command:
        return json_reply(request, self._view.topics.get(request.text("topic")).config)
