"""RocketMQ's rmq-proxy.json, as entries under liftmq's keys."""

import json
import os
from pathlib import Path

from liftmq.config.entries import ConfigError, Entry, read_text
from liftmq.config.jvm import given_properties, take
from liftmq.config.kinds import PATH

PROXY_MODE = "proxyMode"
BROKER_FILE = "brokerConfigPath"
TLS_TEST_MODE = "tlsTestModeEnable"

_OUR_KEYS = {"enableACL": "aclEnable", "tlsCertPath": "tlsCertFile", "tlsKeyPath": "tlsKeyFile"}


def _proxy_home() -> Path | None:
    given = given_properties()
    home = os.environ.get("RMQ_PROXY_HOME") or take(given, "RMQ_PROXY_HOME", PATH)
    home = home or take(given, "rocketmq.home.dir", PATH) or os.environ.get("ROCKETMQ_HOME")
    return Path(home) if home else None


def default_proxy_file() -> Path | None:
    named: Path | None = take(given_properties(), "com.rocketmq.proxy.configPath", PATH)
    return named or _in_proxy_conf("rmq-proxy.json")


def default_broker_file(proxy_file: Path | None) -> Path | None:
    """The broker.conf of a proxy in Local mode that was given none."""
    for entry in read_proxy_file(proxy_file) if proxy_file else ():
        if entry.key == BROKER_FILE:
            return Path(entry.value)
    return _in_proxy_conf("broker.conf")


def _in_proxy_conf(name: str) -> Path | None:
    home = _proxy_home()
    return home / "conf" / name if home and (home / "conf" / name).exists() else None


def is_local_mode(asked: str | None, path: Path | None) -> bool:
    """`asked` is the command line's word, which overrides the file's."""
    entries = [each for each in read_proxy_file(path) if each.key == PROXY_MODE] if path else []
    entry = Entry(PROXY_MODE, asked, "command line") if asked else next(iter(entries), None)
    if entry is not None and entry.value.lower() not in ("cluster", "local"):
        raise ConfigError(
            f"{entry.origin}: proxyMode cannot be {entry.value[:40]!r}. Allowed: cluster or local."
        )
    return entry is not None and entry.value.lower() == "local"


def read_proxy_file(path: Path) -> list[Entry]:
    try:
        table: dict[str, object] | None = json.loads(read_text(path), parse_int=str, parse_float=str)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}:{error.lineno}: this is not valid JSON: {error.msg}. "
            "JSON has no comments, and no comma after the last entry."
        ) from None
    except RecursionError:
        table = None
    if not isinstance(table, dict):
        raise ConfigError(f'{path} must hold one JSON object, such as {{"namesrvAddr": "127.0.0.1:9876"}}.')
    test_mode = str(table.get(TLS_TEST_MODE)).lower()
    if test_mode == "true":  # It asks for a self-signed certificate.
        table = {key: value for key, value in table.items() if key not in ("tlsCertPath", "tlsKeyPath")}
    elif test_mode == "false" and not (table.get("tlsCertPath") or table.get("tlsCertFile")):
        for key, name in (("tlsCertPath", "tls/rocketmq.crt"), ("tlsKeyPath", "tls/rocketmq.key")):
            table[key] = table.get(key) or str(_in_proxy_conf(name) or "")
    return [
        Entry(
            _OUR_KEYS.get(key, key),
            (value if isinstance(value, str) else json.dumps(value)).strip(),
            str(path),
        )
        for key, value in table.items()
        if value not in (None, "")
    ]
