"""A real etcd on loopback."""

import base64
import json
import shutil
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

from harness.servers.processes import LOOPBACK, free_port, wait_until


class Etcd:
    def __init__(self, folder, *options, context=None):
        """`context` is given for an etcd whose `options` turn TLS on."""
        assert shutil.which("etcd"), "these tests need etcd: on Debian, install etcd-server"
        self.folder = Path(folder)
        self.address = f"{LOOPBACK}:{free_port()}"
        self.url = f"{'https' if context else 'http'}://{self.address}"
        self._context = context
        peer = f"http://{LOOPBACK}:{free_port()}"
        self._command = [
            *("etcd", "--name=only", f"--data-dir={self.folder / 'data'}", f"--initial-cluster=only={peer}"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}", *options),
        ]
        self._process = None

    def from_config_file(self, **more):
        """Has it started with --config-file, which holds the same settings and `more`."""
        settings = dict(option.removeprefix("--").split("=", 1) for option in self._command[1:])
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "etcd.yml").write_text(json.dumps(settings | more))
        self._command = ["etcd", f"--config-file={self.folder / 'etcd.yml'}"]
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "etcd.log").open("ab") as log:
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_until(self._is_serving, 60, what="etcd to start")
        except BaseException:
            self.kill()
            raise
        return self

    def post(self, path, body=b"{}"):
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=self._context)
        )
        with opener.open(f"{self.url}/v3/{path}", body, timeout=5) as response:
            return response.read()

    def term(self):
        key = base64.b64encode(b"/liftmq/DefaultCluster/broker-a/term").decode()
        found = json.loads(self.post("kv/range", json.dumps({"key": key}).encode())).get("kvs")
        return json.loads(base64.b64decode(found[0]["value"])) if found else {"epoch": 0, "in_sync": []}

    def _is_serving(self):
        assert self._process.poll() is None, (self.folder / "etcd.log").read_text()
        try:
            return self.post("maintenance/status")
        except urllib.error.HTTPError as error:
            return error.code == 404  # It serves, with its JSON gateway off.
        except OSError:
            return False

    def kill(self):
        self._process.kill()
        self._process.wait()

    def wipe(self):
        self.kill()
        shutil.rmtree(self.folder / "data")
