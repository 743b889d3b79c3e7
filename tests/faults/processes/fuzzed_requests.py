"""Requests that are nearly right, so that they get past the first check and reach the code behind it."""

import json

import msgspec

from harness.inprocess.rig import batch_request, log_offset_of
from liftmq.protocol.codes import Request
from liftmq.protocol.message.properties import Property
from liftmq.protocol.remoting.command import Command
from liftmq.protocol.remoting.send_fields import LONG_FIELDS, SHORT_FIELDS

_NUMBERS = [0, -1, 1, 2, 7, 8, 12, 1025, 2**31 - 1, 2**31, -(2**31), 2**63 - 1, -(2**63), 2**64, 10**30]
_TEXTS = [
    *map(str, _NUMBERS),
    *["", " ", "true", "null", "1.5", "1e400", "0x10", "１２", "9" * 5000, "x" * 128, "x" * 40_000],
    *[
        "..",
        "../escaped",
        "a/b",
        "\0",
        "\n\x1b[2J",
        "\x01\x02",
        "订单",
        "%s{0}",
        "a@b",
        "@",
        ":",
        ";",
        ",",
        "+=",
    ],
    *["%RETRY%", "%DLQ%", "%RETRY%readers", "%DLQ%readers", "TBW102", "SCHEDULE_TOPIC_XXXX"],
    *["rmq_sys_liftmq_journal", "rmq_sys_liftmq_timers", "SQL92", "a > 1", "((((", "a||", "UPPER"],
]
_VALUES = [None, True, 1.5, [], {}, [[]], [None], {"a": None}, *_NUMBERS, *_TEXTS]
_PROPERTIES = [value for name, value in vars(Property).items() if name.isupper()]

_USUAL = {
    "fuzzed": ["topic", "topicList", "statsKey"],
    "readers": ["group", "groupName", "consumerGroup"],
    "client": ["clientID", "clientId", "clientAddr"],
    "DefaultCluster": ["cluster", "clusterName"],
    "other": ["brokerName", "namespace", "key", "value", "msgId", "storeId"],
    "127.0.0.1:0": ["brokerAddr", "haServerAddr"],
    "0": [
        "brokerId",
        "queueOffset",
        "commitOffset",
        "beginTimestamp",
        "delayLevel",
        "topicSysFlag",
        "bodyCrc32",
    ],
    "1": [
        "timestamp",
        "subVersion",
        "suspendTimeoutMillis",
        "heartbeatTimeoutMillis",
        "invisibleTime",
        "pollTime",
    ],
    "512": ["size"],
    "4": ["readQueueNums", "writeQueueNums", "maxMsgNums", "maxNum"],
    "6": ["perm"],
    "8": ["commitOrRollback"],
    "9000000000000": ["endTimestamp"],
    "100000": ["maxMsgBytes"],
    "false": [
        *["order", "isForce", "compressed", "cleanOffset", "removeOffset", "jstackEnable"],
        *["setZeroIfNotFound", "acceptStandardJsonOnly", "_UNIQUE_KEY_QUERY"],
    ],
    "*": ["subscription"],
    "TAG": ["expressionType"],
    "LOWER": ["boundaryType"],
    "+message.type=MIXED": ["attributes"],
    "SINGLE_TAG": ["topicFilterType"],
    "TOPIC_PUT_NUMS": ["statsName"],
}
_SEND = ["producers", "fuzzed", "TBW102", "4", "0", "4", "1", "0", "", "0", "false", "16", "false"]

_SUBSCRIPTION = {
    "topic": "fuzzed",
    "subString": "*",
    "expressionType": "TAG",
    "subVersion": 1,
    "codeSet": [1],
}
_CONSUMER = {"groupName": "readers", "messageModel": 1, "subscriptionDataSet": [_SUBSCRIPTION]}
_QUEUE = {"brokerName": "broker-a", "queueId": 0, "topic": "fuzzed"}
_LOCK = {"consumerGroup": "readers", "clientId": "client", "mqSet": [_QUEUE]}
_TOPIC = {"topicName": "other", "readQueueNums": 1, "writeQueueNums": 1, "perm": 6, "topicSysFlag": 0}
_VERSION = {"counter": 1, "timestamp": 1, "stateVersion": 0}
_BODIES = {
    Request.HEART_BEAT: {
        "clientID": "client",
        "producerDataSet": [{"groupName": "producers"}],
        "consumerDataSet": [_CONSUMER],
    },
    Request.CHECK_CLIENT_CONFIG: {
        "clientId": "client",
        "group": "readers",
        "subscriptionData": _SUBSCRIPTION,
    },
    Request.LOCK_BATCH_MQ: _LOCK,
    Request.UNLOCK_BATCH_MQ: _LOCK,
    Request.UPDATE_AND_CREATE_SUBSCRIPTION_GROUP: {
        "groupName": "readers",
        "retryQueueNums": 1,
        "retryMaxTimes": 16,
        "brokerId": 0,
        "groupRetryPolicy": {"type": "CUSTOMIZED", "customizedRetryPolicy": {"next": [1000]}},
        "attributes": {"+priority.factor": "0"},
    },
    Request.REGISTER_BROKER: {
        "topicConfigSerializeWrapper": {"topicConfigTable": {"other": _TOPIC}, "dataVersion": _VERSION}
    },
    Request.QUERY_DATA_VERSION: _VERSION,
    Request.REGISTER_TOPIC_IN_NAMESRV: {"queueDatas": [{"brokerName": "other", **_TOPIC}], "brokerDatas": []},
    Request.QUERY_ASSIGNMENT: {"topic": "fuzzed", "consumerGroup": "readers", "clientId": "client"},
    Request.SET_MESSAGE_REQUEST_MODE: {"topic": "fuzzed", "consumerGroup": "readers", "mode": "POP"},
    Request.BATCH_ACK_MESSAGE: {
        "acks": [{"c": "readers", "t": "fuzzed", "q": 0, "so": 0, "pt": 1, "rq": 0, "b": "AQ=="}]
    },
}
_POP = {"group": "readers", "topic": "fuzzed", "maxRetries": 1}
_PACKED_BODIES = {
    Request.POP: _POP
    | {
        "maxCount": 4,
        "invisible": 10,
        "wait": 1,
        "queueId": -1,
        "start": 0,
        "maxBytes": 999,
        "attemptId": "a",
    },
    Request.ACK_POPPED: _POP | {"action": "retry", "receipts": [[0, 0, 1, 0]], "delay": 1},
}


class Fuzzer:
    def __init__(self, chance, link):
        """Sets the broker up with something for each request to name."""
        self._chance = chance
        link.create_topic("fuzzed", 4)
        half = link.prepare("fuzzed")
        self._fields = {name: value for value, names in _USUAL.items() for name in names} | {
            **dict(zip(LONG_FIELDS.all + SHORT_FIELDS.all, _SEND * 2, strict=True)),
            "offset": str(log_offset_of(link.send("fuzzed", KEYS="other"))),
            "position": str(log_offset_of(half)),
            "id": half.fields["transactionId"],
            "commit": "true",
            "commitLogOffset": str(log_offset_of(half)),
            "tranStateTableOffset": half.fields["queueOffset"],
            "recallHandle": link.send("fuzzed", TIMER_DELAY_SEC=1).fields["recallHandle"],
        }

    def request(self, code):
        chance = self._chance
        rate = chance.choice([0.02, 0.1, 0.3])
        properties = self._properties()
        fields = {
            name: chance.choice(_TEXTS) if chance.random() < rate else value
            for name, value in (self._fields | {"properties": properties, "i": properties}).items()
            if chance.random() > rate / 4
        }
        if code in _BODIES:
            body = json.dumps(self._changed(_BODIES[code], rate)).encode()
        elif code in _PACKED_BODIES:
            text = json.dumps(self._changed(_PACKED_BODIES[code], rate))
            # MessagePack has no numbers beyond 64 bits.
            body = msgspec.msgpack.encode(
                json.loads(text, parse_int=lambda digits: min(int(digits), 2**64 - 1))
            )
        elif code == Request.SEND_BATCH_MESSAGE:
            body = batch_request(
                "", [(b"entry", {chance.choice(_PROPERTIES): chance.choice(_TEXTS)[:200]})] * 2
            ).body
        else:
            body = b"a=b"
        if chance.random() < rate:
            at = chance.randrange(len(body))
            body = (
                body[:at] + chance.randbytes(chance.randrange(5)) + body[at + chance.choice([1, 4, 9999]) :]
            )
        is_binary = chance.random() < 0.3 and code < 2**15  # Pop's codes do not fit a binary header.
        return Command(code, fields, body, flag=chance.choice([0] * 9 + [2]), binary=is_binary)

    def _properties(self):
        chance = self._chance
        pairs = {name: chance.choice(_TEXTS) for name in chance.sample(_PROPERTIES, chance.randrange(4))}
        pairs |= chance.choice([{}, {}, {"TRAN_MSG": "true", "PGROUP": "producers"}, {"TIMER_DELAY_MS": "1"}])
        return "\x02".join(f"{name}\x01{value}" for name, value in pairs.items())

    def _changed(self, value, rate):
        if self._chance.random() < rate / 2:
            return self._chance.choice(_VALUES)
        if isinstance(value, dict):
            return {name: self._changed(each, rate) for name, each in value.items()}
        return [self._changed(each, rate) for each in value] if isinstance(value, list) else value
