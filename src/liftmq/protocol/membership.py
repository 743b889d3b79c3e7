"""The broker names that a cluster remembers. They are in the KV config, which every name server can keep."""

from typing import Final, NamedTuple

BROKER_NAMES_NAMESPACE: Final = "LIFTMQ_BROKER_NAMES"
# In a master's registration. It tells a broker that was renamed from one that is away.
STORE_ID_FIELD: Final = "storeId"


class KnownBroker(NamedTuple):
    """The value under a broker's name."""

    cluster: str
    store_id: str = ""

    @classmethod
    def parse(cls, text: str) -> "KnownBroker":
        cluster, _, store_id = text.partition(";")
        return cls(cluster, store_id)

    def text(self) -> str:
        return f"{self.cluster};{self.store_id}"
