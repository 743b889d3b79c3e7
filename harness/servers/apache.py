"""Apache RocketMQ's own name server and broker, from its released jars, on loopback only."""

import contextlib
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

from harness.servers import jars
from harness.servers.processes import LOOPBACK, ServerProcess, free_port, write_conf

VERSION = jars.ROCKETMQ_5
# A test is over before the optimising compiler has paid for itself.
_BRIEF_RUN = ("-Xmx1g", "-XX:TieredStopAtLevel=1")
_PROXY_LAUNCHER = Path(__file__).resolve().with_name("LoopbackProxy.java")

# The replication port has no bind setting and listens on every interface. These services are loaded through
# the broker's own extension point. A lone master needs no such port, and others get it on loopback.
_REPLICATION = {
    "NoReplication": "@Override public void start() {}",
    "LoopbackReplication": """@Override public void start() throws Exception {
        var address = AcceptSocketService.class.getDeclaredField("socketAddressListen");
        address.setAccessible(true);
        int port = getDefaultMessageStore().getMessageStoreConfig().getHaListenPort();
        address.set(acceptSocketService, new java.net.InetSocketAddress("127.0.0.1", port));
        super.start();
    }""",
}


@dataclass
class Apache:
    """A running name server and broker, and how to reach them."""

    namesrv: ServerProcess
    broker: ServerProcess
    address: str
    broker_address: str
    data: Path
    grpc_address: str | None = None

    @property
    def pids(self):
        return [self.namesrv.pid, self.broker.pid]


@contextlib.contextmanager
def apache_rocketmq(settings=None, jvm_options=_BRIEF_RUN, namesrv_port=None, replicated=False):
    """Run a name server and a broker with a temporary store.

    `settings` are extra broker.conf keys and `jvm_options` go to the broker's JVM. A master that is
    `replicated` lets an `apache_slave` follow it. With `enableProxy` its JVM also runs the proxy.
    """
    with tempfile.TemporaryDirectory(prefix="apache-rocketmq-") as folder:
        home = Path(folder)
        namesrv_settings = {"bindAddress": LOOPBACK, "listenPort": namesrv_port or free_port()}
        address = f"{LOOPBACK}:{namesrv_settings['listenPort']}"
        broker_settings = _broker_settings(home, address, settings)
        classpath = server_classpath(home, replicated)
        namesrv = _server(home, classpath, "namesrv", namesrv_settings, ["-Xmx256m"])
        grpc_port = free_port() if broker_settings.pop("enableProxy", False) else None
        broker = _server(home, classpath, "broker", broker_settings, jvm_options)
        if grpc_port:
            broker = _with_proxy(home, address, grpc_port, jvm_options)
        with namesrv, broker:
            broker_address = f"{LOOPBACK}:{broker_settings['listenPort']}"
            yield Apache(
                namesrv,
                broker,
                address,
                broker_address,
                home / "store",
                grpc_port and f"{LOOPBACK}:{grpc_port}",
            )


@contextlib.contextmanager
def apache_slave(namesrv_address, settings, jvm_options):
    with tempfile.TemporaryDirectory(prefix="apache-rocketmq-") as folder:
        home = Path(folder)
        settings = _broker_settings(home, namesrv_address, {**settings, "brokerRole": "SLAVE", "brokerId": 1})
        with _server(home, server_classpath(home, replicated=True), "broker", settings, jvm_options) as slave:
            yield slave


@contextlib.contextmanager
def apache_proxy(namesrv_address, jvm_options):
    """A proxy in Cluster mode, and its address."""
    with tempfile.TemporaryDirectory(prefix="apache-rocketmq-") as folder:
        home, port = Path(folder), free_port()
        server_classpath(home)  # for the source that it writes
        with _with_proxy(home, namesrv_address, port, jvm_options, proxyMode="cluster") as proxy:
            yield proxy, f"{LOOPBACK}:{port}"


def _broker_settings(home, namesrv_address, settings):
    port = free_port()
    return {
        "namesrvAddr": namesrv_address,
        "brokerName": "broker-a",
        "bindAddress": LOOPBACK,
        "brokerIP1": LOOPBACK,
        "brokerIP2": LOOPBACK,
        "listenPort": port,
        "haListenPort": port + 1,
        "storePathRootDir": home / "store",
        **(settings or {}),
    }


def server_classpath(home, replicated=False):
    libraries = jars.classpath(
        f"org.apache.rocketmq:rocketmq-broker:{VERSION}", f"org.apache.rocketmq:rocketmq-namesrv:{VERSION}"
    )
    name = "LoopbackReplication" if replicated else "NoReplication"
    source = home / f"{name}.java"
    base = "org.apache.rocketmq.store.ha.DefaultHAService"
    source.write_text(f"public class {name} extends {base} {{ {_REPLICATION[name]} }}")
    service = home / "extension/META-INF/service/org.apache.rocketmq.store.ha.HAService"
    service.parent.mkdir(parents=True)
    service.write_text(f"{name}\n")
    return f"{home / 'extension'}{os.pathsep}{jars.compile_java([source], libraries)}"


def _with_proxy(home, namesrv_address, grpc_port, jvm_options, **more):
    classpath, *arguments = proxy_main(home, namesrv_address, grpc_port, **more)
    return _java(home, classpath, "proxy", jvm_options, arguments)


def proxy_main(home, namesrv_address, grpc_port, **more):
    """The classpath and arguments for local mode, with the broker whose settings are in `home`."""
    libraries = jars.classpath(f"org.apache.rocketmq:rocketmq-proxy:{VERSION}")
    classpath = jars.compile_java([_PROXY_LAUNCHER, home / "NoReplication.java"], libraries)
    settings = {
        "proxyMode": "local",
        "rocketMQClusterName": "DefaultCluster",
        "brokerConfigPath": str(home / "broker.conf"),
        "namesrvAddr": namesrv_address,
        "localServeAddr": LOOPBACK,
        "grpcServerPort": grpc_port,
        "enablePrintJstack": False,
    }
    (home / "rmq-proxy.json").write_text(json.dumps(settings | more))
    return [f"{home / 'extension'}{os.pathsep}{classpath}", "LoopbackProxy", "-pc", home / "rmq-proxy.json"]


def _server(home, classpath, role, settings, jvm_options):
    startup = f"org.apache.rocketmq.{role}.{role.title()}Startup"
    return _java(
        home, classpath, role, jvm_options, [startup, "-c", write_conf(home / f"{role}.conf", settings)]
    )


def _java(home, classpath, role, jvm_options, arguments):
    command = [
        "java",
        *jars.JAVA_OPENS,
        *jvm_options,
        f"-Duser.home={home}",  # logs and default paths hang from it
        f"-Drocketmq.home.dir={home}",
        f"-Drmq.logback.configurationFile=rmq.{role}.logback.xml",
        "-cp",
        classpath,
        *arguments,
    ]
    return ServerProcess(command, home / f"{role}.out")
