"""A send's header fields have long names under some request codes and single letters under others."""

from typing import Final

from liftmq.protocol.codes import Request


class SendFields:
    """The name of each field on the wire, in one of the two spellings."""

    def __init__(self, names: list[str]) -> None:
        self.all = names
        self.group = names[0]
        self.topic = names[1]
        self.template = names[2]
        self.template_queues = names[3]
        self.queue_id = names[4]
        self.sys_flag = names[5]
        self.born_time_ms = names[6]
        self.flag = names[7]
        self.properties = names[8]
        self.reconsume_times = names[9]
        self.max_retries = names[11]
        self.is_batch = names[12]


LONG_FIELDS: Final = SendFields(
    [
        *("producerGroup", "topic", "defaultTopic", "defaultTopicQueueNums", "queueId", "sysFlag"),
        *("bornTimestamp", "flag", "properties", "reconsumeTimes", "unitMode", "maxReconsumeTimes", "batch"),
    ]
)
SHORT_FIELDS: Final = SendFields(list("abcdefghijklm"))


def send_fields_of(code: int) -> SendFields:
    return LONG_FIELDS if code == Request.SEND_MESSAGE or code == Request.SEND_REPLY_MESSAGE else SHORT_FIELDS
