"""Builds and starts the programs in programs/, each a real client that a test calls over its stdin."""

import json
import os
import select
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from harness.servers import jars

PROGRAMS = Path(__file__).parent / "programs"
ONS = "com.aliyun.openservices:ons-client:1.8.8.8.Final"
SPRING = "org.apache.rocketmq:rocketmq-spring-boot-starter:2.3.5"
GRPC = ["grpc-java", "grpc-go", "grpc-python", "grpc-node"]
_GRPC_JAVA = "org.apache.rocketmq:rocketmq-client-java:5.2.2"
_TOOLS = "org.apache.rocketmq:rocketmq-tools:"
_GSON = "com.google.code.gson:gson:2.11.0"
_BINARY_HEADERS = "-Drocketmq.serialize.type=ROCKETMQ"
_QUICK_START = "-XX:TieredStopAtLevel=1"

# name: (library, source folders, JVM options)
_JAVA = {
    "java4": (_TOOLS + jars.ROCKETMQ_4, ["apache", "apache4"], [_QUICK_START]),
    "java5": (_TOOLS + jars.ROCKETMQ_5, ["apache", "apache5"], [_QUICK_START]),
    "java4-binary": (_TOOLS + jars.ROCKETMQ_4, ["apache", "apache4"], [_QUICK_START, _BINARY_HEADERS]),
    "java5-binary": (_TOOLS + jars.ROCKETMQ_5, ["apache", "apache5"], [_QUICK_START, _BINARY_HEADERS]),
    "java5-optimised": (_TOOLS + jars.ROCKETMQ_5, ["apache", "apache5"], []),
    "grpc-java": (_GRPC_JAVA, ["grpc-java"], [_QUICK_START]),
    "ons": (ONS, ["ons"], [_QUICK_START]),
    "spring": (SPRING, ["spring"], [_QUICK_START]),
}


class ClientError(Exception):
    """What the client library threw or returned."""


class Driver:
    """One running program. `home` takes its logs and local offsets, and is mqadmin's ROCKETMQ_HOME."""

    def __init__(self, name, home):
        self.name = name
        self.home = home
        command = _java_command(name, home) if name in _JAVA else _OTHERS[name](name)
        with (home / "driver.log").open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=home,
                env=_without_proxies(os.environ) | {"HOME": str(home), "ROCKETMQ_HOME": str(home)},
            )

    def call(self, target, method, arguments, timeout=90):
        """The program's answer, which has either a `result` or a `handle`."""
        call = {"target": target, "method": method, "arguments": arguments}
        self._process.stdin.write(json.dumps(call).encode() + b"\n")
        self._process.stdin.flush()
        ready, _, _ = select.select([self._process.stdout], [], [], timeout)
        if not ready or not (line := self._process.stdout.readline()):
            self.stop()
            raise RuntimeError(f"{self.name} gave no answer to {method}: see the logs in {self.home}")
        answer = json.loads(line)
        if "error" in answer:
            raise ClientError(answer["error"])
        return answer

    @property
    def running(self):
        return self._process.poll() is None

    def stop(self):
        with self._process:
            self._process.kill()


def _without_proxies(environment):
    """gRPC libraries would send their calls to an HTTP proxy."""
    return {name: value for name, value in environment.items() if not name.lower().endswith("_proxy")}


def _go_command(name):
    binary = jars.CACHE.parent / name / "driver"
    jars.run_tool(["go", "build", "-buildvcs=false", "-o", binary, "."], cwd=PROGRAMS / name)
    return [binary]


def _node_command(name):
    folder = jars.CACHE.parent / name
    lock = (PROGRAMS / name / "package-lock.json").read_bytes()
    shutil.copytree(PROGRAMS / name, folder, dirs_exist_ok=True)
    installed = folder / "node_modules" / ".installed"
    if not installed.exists() or installed.read_bytes() != lock:
        jars.run_tool(["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder)
        installed.write_bytes(lock)
    return ["node", folder / "main.js"]


_OTHERS = {
    "go": _go_command,
    "grpc-go": _go_command,
    "grpc-node": _node_command,
    "grpc-python": lambda name: [sys.executable, PROGRAMS / name / "main.py"],
}


def _java_command(name, home):
    library, folders, options = _JAVA[name]
    sources = [source for folder in ["driver", *folders] for source in (PROGRAMS / folder).glob("*.java")]
    classpath = jars.compile_java(sources, jars.classpath(library, _GSON))
    # These clients have public hosts among their defaults. With a hosts file, Java resolves no other name.
    (home / "hosts").write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    (home / "conf").mkdir()
    (home / "conf/logback_tools.xml").write_text("<configuration/>")  # mqadmin 4.x insists on one
    return [
        "java",
        *jars.JAVA_OPENS,
        *options,
        "-Xmx512m",
        "-XX:+UseSerialGC",
        "-Drocketmq.client.rebalance.minInterval=20",  # 5.x puts off a second notice for 1 s
        "-Dfile.encoding=UTF-8",
        f"-Duser.home={home}",
        f"-Djdk.net.hosts.file={home / 'hosts'}",
        "-cp",
        classpath,
        "Main",
    ]
