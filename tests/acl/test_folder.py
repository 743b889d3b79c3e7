"""The ways in which RocketMQ's access rules are laid out."""

import pytest

from harness.inprocess.acl import read_rules
from harness.inprocess.clock import ManualClock
from liftmq.acl.control import CHECK_INTERVAL_MS, MAX_FOLDER_ENTRIES, STEPS_PER_TICK, AccessControl
from liftmq.acl.rules import Right
from liftmq.config.load import Sources, load_broker
from liftmq.errors import StartError


def account(key, secret="secret"):
    return f"accounts:\n- accessKey: {key}\n  secretKey: {secret}\n"


class Home:
    def __init__(self, folder):
        self.conf = folder / "conf"
        self.clock = ManualClock()

    def write(self, files):
        for name, text in files.items():
            (self.conf / name).parent.mkdir(parents=True, exist_ok=True)
            (self.conf / name).write_text(text)

    def start(self, files, conf="broker.conf"):
        self.write({conf: "aclEnable=true", **files})
        self.access = AccessControl(load_broker(Sources(file=self.conf / conf)).settings, self.clock)

    def tick(self):
        self.clock.advance(CHECK_INTERVAL_MS)
        return self.access.tick()

    def keys(self):
        return "".join(key for key in "abc" if self.access.has_account(key))


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.delenv("ROCKETMQ_HOME", raising=False)
    return Home(tmp_path)


@pytest.mark.parametrize(
    ("files", "keys"),
    [
        ({"acl/plain_acl.yml": account("a")}, "a"),
        ({"acl/plain_acl.yml": account("a"), "plain_acl.yml": ""}, "a"),
        ({"acl/1.yaml": account("a"), "acl/team/2.yml": account("b"), "plain_acl.yml": account("c")}, "abc"),
        (
            {
                "acl/empty.yml": "# none\n---\n",
                "acl/old.yml.bak": account("b"),
                "plain_acl.yml": account("a"),
            },
            "a",
        ),
        (
            {"acl/tools.yml": "accessKey: b\n", "acl/..old/a.yml": account("c"), "acl/a.yml": account("a")},
            "a",
        ),
        ({"acl/a.yml": account("a"), "plain_acl.yml": "!!org.apache.Data\n" + account("b")}, "ab"),
    ],
    ids=["4.9.3", "made-empty", "several", "idle-files", "tools-and-kubernetes", "tagged"],
)
@pytest.mark.parametrize("conf", ["broker.conf", "2m-2s-sync/broker-a.properties"])
def test_a_layout_gives_its_accounts(home, files, keys, conf):
    home.start(files, conf)
    assert home.keys() == keys


def test_a_file_that_acl_file_names_stands_alone(home):
    conf = f"aclEnable=true\naclFile={home.conf}/plain_acl.yml"
    home.start({"broker.conf": conf, "plain_acl.yml": account("a"), "acl/b.yml": account("b")})
    assert home.keys() == "a"


def test_white_lists_add_up_and_the_folders_account_prevails_with_a_warning(home, caplog):
    listed = "globalWhiteRemoteAddresses: ['{}']\n".format
    home.start(
        {
            "acl/a.yml": account("a", "first") + listed("10.0.0.1"),
            "plain_acl.yml": account("a", "second") + listed("fd00:1:*"),
        }
    )
    assert home.access.authenticate("127.0.0.1", "a", "first".__eq__).access_key == "a"
    assert all(home.access.authenticate(ip, "", "".__eq__).admin for ip in ("10.0.0.1", "fd00:1::9"))
    assert "plain_acl.yml, line 2: this account has no effect, because" in caplog.text


def test_a_file_that_comes_or_goes_is_an_edit(home):
    home.start({"plain_acl.yml": account("a")})
    home.write({"acl/b.yml": account("b")})
    assert (home.tick(), home.tick(), home.keys()) == (False, True, "ab")
    (home.conf / "acl/b.yml").unlink()
    assert (home.tick(), home.tick(), home.keys()) == (False, True, "a")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"acl/bad.yml": "acounts: []", "plain_acl.yml": account("a")}, r"bad\.yml, line 1: .*accounts\?"),
        ({"acl/a.yml": "", "plain_acl.yml": ""}, "is empty"),
        ({"acl/notes.txt": ""}, r"plain_acl\.yml \(No such file"),
        ({f"acl/{number}": "" for number in range(MAX_FOLDER_ENTRIES + 1)}, "holds over"),
    ],
)
def test_a_layout_with_a_mistake_or_no_rules_is_refused(home, files, words):
    with pytest.raises(StartError, match=words):
        home.start(files)


def test_a_long_file_is_reloaded_over_many_ticks_and_takes_effect_whole(home):
    home.start({"plain_acl.yml": account("a")})
    rights = "".join(f"  - topic-{number}=PUB\n" for number in range(3 * STEPS_PER_TICK))
    home.write({"plain_acl.yml": account("b") + "  topicPerms:\n" + rights})
    ticks = 0
    while not home.tick():
        ticks += 1
        assert home.keys() == "a" and ticks < 20
    assert ticks > 3 and home.keys() == "b"


def test_anchors_and_merges_are_read_as_yaml_means_them(tmp_path):
    path = tmp_path / "acl.yml"
    path.write_text(
        "accounts:\n"
        "- &shop {accessKey: a, secretKey: one, admin: true, topicPerms: &own [orders=PUB]}\n"
        "- {<<: *shop, accessKey: b, admin: false}\n"
        "- {accessKey: c, secretKey: two, topicPerms: *own}\n"
    )
    accounts = read_rules(path).accounts.values()
    assert [(it.secret_key, it.admin) for it in accounts] == [("one", True), ("one", False), ("two", False)]
    assert all(it.topic_rights == {"orders": Right.PUB} for it in accounts)
