"""Reads RocketMQ's plain_acl.yml. An error gives the line and never a value, which might be a secret."""

import difflib
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Final

import yaml

from liftmq.acl.addresses import Span, WhiteList, parse_addresses
from liftmq.acl.rules import AccessRules, Account, Right
from liftmq.acl.yaml_nodes import LineError, compose
from liftmq.config.settings import MASK
from liftmq.errors import StartError
from liftmq.protocol.names import RETRY_PREFIX, is_stored_topic_name

MAX_FILE_SIZE: Final = 4 * 1024 * 1024

# mqadmin writes dataVersion into the files that it maintains.
_FILE_KEYS: Final = ("globalWhiteRemoteAddresses", "accounts", "dataVersion")
_ACCOUNT_KEYS: Final = (
    *("accessKey", "secretKey", "whiteRemoteAddress", "admin"),
    *("defaultTopicPerm", "defaultGroupPerm", "topicPerms", "groupPerms"),
)
_RIGHTS: Final = {
    "DENY": Right.DENY,
    "PUB": Right.PUB,
    "SUB": Right.SUB,
    "PUB|SUB": Right.EITHER,
    "SUB|PUB": Right.EITHER,
}
_BOOLEANS: Final = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def reading_rules(paths: Sequence[Path], warn: Callable[[str], None]) -> Iterator[AccessRules | None]:
    """Yields None after each small step, and then the rules of all the files together.

    As in RocketMQ, an empty file is passed over, and of two files with one accessKey the earlier prevails.
    A mistake raises StartError, with the file, the line and the cause.
    """
    accounts: dict[str, Account] = {}
    homes: dict[str, Path] = {}  # The file that each is from.
    spans: list[Span] = []
    is_empty = True
    for path in paths:
        try:
            root = yield from compose(_read_text(path))
            if root is None or _is_blank(root):
                continue
            is_empty = False
            entries = _entries(root, _FILE_KEYS, "the file")
            spans += yield from _spans(entries.get("globalWhiteRemoteAddresses"))
            in_file: set[str] = set()
            for node in _items(entries.get("accounts")):
                account = yield from _account(node)
                key = account.access_key
                if key in in_file:
                    raise LineError(node, "an earlier account has the same accessKey")
                in_file.add(key)
                homes.setdefault(key, path)
                if accounts.setdefault(key, account) != account:
                    cause = f"this account has no effect, because {homes[key]} has the same accessKey"
                    warn(f"{path}, {LineError(node, cause)}")
        except LineError as error:
            raise StartError(f"{path}, {error}") from None
    if is_empty:
        raise StartError(f"{paths[-1]} is empty: to let nobody in, write `accounts: []`")
    yield AccessRules(accounts, WhiteList(spans))


def _read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise StartError(
            f"Cannot read the access rules in {path} ({error.strerror}): aclFile names that file"
        ) from None
    if len(text) > MAX_FILE_SIZE:
        raise StartError(f"{path} is over the limit of {MAX_FILE_SIZE} characters")
    return text


def _account(node: yaml.Node) -> Generator[None, None, Account]:
    yield
    entries = _entries(node, _ACCOUNT_KEYS, "an account")

    def required(key: str) -> str:
        if key not in entries:
            raise LineError(node, f"this account has no {key} (one that starts with #, ! or & needs quotes)")
        return _text(entries[key], key)

    topics: dict[str, Right] = {}
    groups: dict[str, Right] = {}
    for item in _items(entries.get("groupPerms")):
        yield
        _grant(item, groups, *_resource_right(item))
    for item in _items(entries.get("topicPerms")):
        yield
        name, right = _resource_right(item)
        # To RocketMQ a retry topic and its group are one resource.
        _grant(
            item, groups if name.startswith(RETRY_PREFIX) else topics, name.removeprefix(RETRY_PREFIX), right
        )
    access_key, secret_key = required("accessKey"), required("secretKey")
    if secret_key == MASK:
        raise LineError(entries["secretKey"], "secretKey is the mask that hides a secret: write the real one")
    spans = yield from _spans(entries.get("whiteRemoteAddress"))
    return Account(
        access_key=access_key,
        secret_key=secret_key,
        white_list=WhiteList(spans),
        admin=_is_admin(entries.get("admin")),
        default_topic_right=_default_right(entries.get("defaultTopicPerm")),
        default_group_right=_default_right(entries.get("defaultGroupPerm")),
        topic_rights=topics,
        group_rights=groups,
    )


def _entries(node: yaml.Node, known: Sequence[str], what: str) -> dict[str, yaml.Node]:
    """A mapping's entries that have a value. A misspelt key is refused, since it may hold a DENY."""
    if not isinstance(node, yaml.MappingNode):
        raise LineError(node, f"{what} must consist of `key: value` lines, with the keys {', '.join(known)}")
    entries: dict[str, yaml.Node] = {}
    for key_node, value in node.value:
        key = _text(key_node, "a key")
        if key not in known:
            nearest = difflib.get_close_matches(key[:100], known, 1)
            advice = f"did you mean {nearest[0]}?" if nearest else f"it takes {', '.join(known)}"
            raise LineError(key_node, f"{what} has an unknown key: {advice}")
        if key in entries:
            raise LineError(key_node, f"{key} is given twice")
        entries[key] = value
    return {key: value for key, value in entries.items() if not _is_blank(value)}


def _is_blank(node: yaml.Node) -> bool:
    if not isinstance(node, yaml.ScalarNode):
        return False
    return not node.value or (node.style is None and node.value in ("~", "null", "Null", "NULL"))


def _items(node: yaml.Node | None) -> list[yaml.Node]:
    """A list's items. A single value counts as a list of one."""
    if node is None:
        return []
    return (
        [item for item in node.value if not _is_blank(item)]
        if isinstance(node, yaml.SequenceNode)
        else [node]
    )


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise LineError(node, f"{what} must be a single value")
    text = str(node.value)
    if not text.isprintable() or "\N{REPLACEMENT CHARACTER}" in text:
        raise LineError(node, f"{what} has an invisible character, or one that is not in UTF-8")
    if node.style is None and node.start_mark.line != node.end_mark.line:
        raise LineError(node, f"{what} runs on into the next line: check that line's indentation")
    return text


def _is_admin(node: yaml.Node | None) -> bool:
    if node is None:
        return False
    admin = _BOOLEANS.get(_text(node, "admin").lower())
    if admin is None:
        raise LineError(node, "admin must be true or false")
    return admin


def _right(node: yaml.Node, text: str) -> Right:
    right = _RIGHTS.get(text.replace(" ", "").upper())
    if right is None:
        raise LineError(node, "a permission must be DENY, PUB, SUB or PUB|SUB")
    return right


def _default_right(node: yaml.Node | None) -> Right:
    return Right.DENY if node is None else _right(node, _text(node, "a default permission"))


def _resource_right(node: yaml.Node) -> tuple[str, Right]:
    if not isinstance(node, yaml.ScalarNode) or "=" not in node.value:
        raise LineError(node, "write each permission as `- name=PERMISSION`, such as `- orders=PUB|SUB`")
    name, _, right = _text(node, "a permission").partition("=")
    if not is_stored_topic_name(name.strip()):
        raise LineError(node, "a name must be one exact topic or group, of a-z, A-Z, 0-9, %, |, _ and -")
    return name.strip(), _right(node, right)


def _grant(node: yaml.Node, rights: dict[str, Right], name: str, right: Right) -> None:
    if rights.setdefault(name, right) != right:
        raise LineError(node, "this account already gives that name another permission")


def _spans(node: yaml.Node | None) -> Generator[None, None, list[Span]]:
    spans: list[Span] = []
    for item in _items(node):
        yield
        try:
            spans += parse_addresses(_text(item, "an address"))
        except ValueError:
            raise LineError(
                item, "write an address as 10.0.0.1, 10.0.0.*, 10.0.0.1-9, 10.0.0.{1,2} or 10.0.0.0/24"
            ) from None
    return spans
