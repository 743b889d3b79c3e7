"""One store folder and one broker.conf, which Apache's broker and liftmq's take turns to serve."""

import hashlib
import os
import socket
import subprocess
import sys

from harness.servers import apache, jars
from harness.servers.processes import LOOPBACK, LiftmqNamesrv, ServerProcess, free_port, write_conf
from harness.wire.link import Link
from liftmq.config.load import Sources, load_broker
from liftmq.config.settings import BrokerSettings, keys_of
from liftmq.testing import EmbeddedServer
from tests.interop.drivers import PROGRAMS

# The broker's jar of 4.9.8 was never published.
VERSIONS = {"4": "4.9.7", "5": apache.VERSION}
SEGMENT = 64 * 1024
SOON_SECONDS = 25
# Delay levels.
AT_ONCE, SOON, FAR = 1, 2, 3

_SETTINGS = {
    "brokerName": "broker-a",
    "bindAddress": LOOPBACK,
    "brokerIP1": LOOPBACK,
    "brokerIP2": LOOPBACK,
    "mappedFileSizeCommitLog": SEGMENT,
    "mappedFileSizeConsumeQueue": 400,
    "maxHashSlotNum": 64,
    "maxIndexNum": 500,
    "messageDelayLevel": f"1s {SOON_SECONDS}s 20h",
    "transactionTimeOut": 500,
    "transactionCheckInterval": 1000,
    "transactionCheckMax": 1000,
    "flushConsumerOffsetInterval": 500,
    # Saved once, after 10 s. A killed broker has then delivered more than delayOffset.json says.
    "flushDelayOffsetInterval": 3_600_000,
    "waitTimeMillsInSendQueue": 30_000,
    "osPageCacheBusyTimeOutMills": 30_000,
}
# A timer more than four seconds away is rolled, as one more than two days away usually is.
_SETTINGS_5 = {"recallMessageEnable": True, "timerRollWindowSlot": 4, "mappedFileSizeTimerLog": 1 << 20}
_LOGBACK = """<configuration><appender name="out" class="ch.qos.logback.core.ConsoleAppender">
<encoder><pattern>%level %msg%n</pattern></encoder></appender>
<root level="WARN"><appender-ref ref="out"/></root></configuration>"""


def widespread_paths(root):
    """Keys that many a broker.conf has and Apache ignores, so that no data is where they point."""
    return {
        "storePathConsumeQueue": root / "consumerqueue",
        "storePathIndex": root / "keys",
        "storeCheckpoint": root / "checkpoint",
        "abortFile": root / "abort",
    }


class Site:
    def __init__(self, home, major, **settings):
        self.home = home
        self.major = major
        self.root = home / "store"
        self.namesrv = LiftmqNamesrv(home / "namesrv")
        self.address = self.namesrv.address
        self.port, self.grpc_port = free_port(), free_port()
        own = {"namesrvAddr": self.address, "listenPort": self.port, "storePathRootDir": self.root}
        own |= _SETTINGS_5 if major == "5" else {}
        self.conf = write_conf(home / "broker.conf", _SETTINGS | own | settings)
        # With a hosts file, Java resolves no other name.
        (home / "hosts").write_text(f"{LOOPBACK} localhost {socket.gethostname()}\n")
        (home / "conf").mkdir()
        (home / "conf/logback_broker.xml").write_text(_LOGBACK)
        if major == "5":
            self._main = [apache.server_classpath(home), "org.apache.rocketmq.broker.BrokerStartup"]
        else:
            libraries = jars.classpath(f"org.apache.rocketmq:rocketmq-broker:{VERSIONS[major]}")
            self._main = [jars.compile_java(PROGRAMS.glob("broker4/*.java"), libraries), "LoopbackBroker"]

    def apache(self, with_proxy=False):
        main = [*self._main, "-c", self.conf]
        if with_proxy:
            lenient = {"enableTopicMessageTypeCheck": False, "minInvisibleTimeMillsForRecv": 1000}
            main = apache.proxy_main(self.home, self.address, self.grpc_port, **lenient)
        options = ["-Xmx400m", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", *jars.JAVA_OPENS]
        options += [f"-D{name}={self.home}" for name in ("user.home", "rocketmq.home.dir")]
        options += [f"-Djdk.net.hosts.file={self.home / 'hosts'}"]
        options += ["-Drmq.logback.configurationFile=rmq.broker.logback.xml"]
        return ServerProcess(["java", *options, "-cp", *main], self.home / "apache.out")

    def liftmq(self):
        mqbroker = os.path.join(os.path.dirname(sys.executable), "mqbroker")
        return ServerProcess([mqbroker, "-c", self.conf], self.home / "liftmq.log")

    def embedded(self, **more):
        """liftmq in this process, where its clock can be moved."""
        loaded = load_broker(Sources(file=self.conf)).settings
        settings = {name: getattr(loaded, name) for name in keys_of(BrokerSettings)} | {"namesrv_addr": ()}
        return EmbeddedServer(**settings | more)

    def run(self, *words):
        command = [sys.executable, "-m", "liftmq", *words, "-c", self.conf]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    def link(self):
        return Link(f"{LOOPBACK}:{self.port}")

    def fingerprint(self):
        """Every name in the store, with each file's content and time of change."""
        return {
            str(path.relative_to(self.root)): path.is_file()
            and (hashlib.sha256(path.read_bytes()).hexdigest(), path.stat().st_mtime_ns)
            for path in self.root.rglob("*")
        }
