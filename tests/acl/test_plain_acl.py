import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.accounts import PLAIN_ACL
from harness.inprocess.acl import read_rules
from liftmq.acl.rules import Right
from liftmq.errors import StartError

SAMPLE = PLAIN_ACL.read_text()


def read(folder, content):
    path = folder / "plain_acl.yml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rules(path)


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE,
        "\ufeff" + SAMPLE.replace("\n", "\r\n"),
        "# 访问控制\n".encode("gbk") + SAMPLE.encode(),
        "---\n" + SAMPLE.replace("\n", "  \n"),
        SAMPLE.replace("stock=PUB|SUB", "stock = sub | pub").replace("admin: true", "admin: Yes"),
        SAMPLE.replace("whiteRemoteAddress:\n", "whiteRemoteAddress: null\n")
        + "dataVersion:\n- {counter: 3, timestamp: 1}\n",
        SAMPLE.replace("groupPerms:\n      - billing=DENY", "groupPerms: [billing=DENY]"),
        SAMPLE.replace("    groupPerms:\n      - billing=DENY", "      - '%RETRY%billing=DENY'"),
    ],
    ids=["clean", "windows", "gbk", "spaces", "case", "mqadmin", "flow", "retry-topic"],
)
def test_a_file_as_people_save_it_gives_the_same_rules(tmp_path, content):
    rules = read(tmp_path, content)
    shop, reports, operator = rules.accounts.values()
    assert [each.secret_key for each in (shop, reports, operator)] == [
        "00123456",
        "1e5_hush",
        "#operator: hush",
    ]
    assert [each.admin for each in (shop, reports, operator)] == [False, False, True]
    assert shop.topic_rights == {"orders": Right.PUB, "payments": Right.SUB, "stock": Right.EITHER}
    assert reports.group_rights == {"billing": Right.DENY}
    assert "10.0.1.7" in rules.white_list
    assert "10.0.2.9" in reports.white_list
    assert not shop.white_list


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("secretKey: 00123456", "secretKey: *hush", 6, "not valid YAML"),
        ("secretKey: 00123456", "secretKey: @hush", 6, "put quotes round"),
        ("secretKey: 00123456", "secretKey: #hush", 5, "has no secretKey"),
        ("secretKey: 00123456", "secretKey: !hush", 5, "has no secretKey"),
        ("secretKey: 00123456", "secretKey:hush", 6, "the space after each colon"),
        ("secretKey: 00123456", "  secretKey:hush", 5, "runs on into the next line"),
        ("secretKey: 00123456", "secretKey: hush\u200b", 6, "invisible character"),
        ("secretKey: 00123456", "secretKey: [hush]", 6, "must be a single value"),
        ("secretKey: 00123456", "hush: 1", 6, "unknown key"),
        ("    secretKey: 00123456", "\tsecretKey: hush", 6, "there is a tab"),
        ("secretKey: 00123456", "secretKey:\xa0hush", 6, "no-break"),
        ("accessKey: shop", "accessKey:\xa0shop", 5, "no-break"),
        ("globalWhite", "```yaml\nglobalWhite", 1, "code fence"),
        ("admin: false", "admin: hush", 8, "true or false"),
        ("admin: false", "secretKey: hush", 8, "secretKey is given twice"),
        ("    topicPerms:\n      - orders", "    topicPerm:\n      - orders", 11, "did you mean topicPerms?"),
        ("orders=PUB", "orders=WRITE", 12, "DENY, PUB, SUB or PUB|SUB"),
        ("orders=PUB", "orders: PUB", 12, "name=PERMISSION"),
        ("orders=PUB", "order*=DENY", 12, "one exact topic"),
        ("payments=SUB", "orders=DENY", 13, "another permission"),
        ("accessKey: reports", "accessKey: shop", 19, "same accessKey"),
        ("10.0.1.*", "10.0.1.300", 2, "write an address as"),
    ],
)
def test_a_mistake_is_named_by_line_without_showing_a_value(tmp_path, old, new, line, cause):
    with pytest.raises(StartError) as caught:
        read(tmp_path, SAMPLE.replace(old, new))
    assert str(caught.value).startswith(f"{tmp_path / 'plain_acl.yml'}, line {line}: ")
    assert cause in str(caught.value)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("# nothing\n", "is empty"),
        (SAMPLE.encode("utf-16"), "UTF-8"),
        ("[" * 2000, "nested too deeply"),
        ("#" * 5_000_000, "over the limit"),
    ],
    ids=["empty", "utf-16", "nested", "huge"],
)
def test_an_unusable_file_is_refused(tmp_path, content, cause):
    with pytest.raises(StartError, match=cause):
        read(tmp_path, content)


def test_a_missing_file_names_the_setting(tmp_path):
    with pytest.raises(StartError, match=r"No such file.*aclFile"):
        read_rules(tmp_path / "absent.yml")


@settings(max_examples=150, deadline=None)
@given(at=st.integers(0, len(SAMPLE)), junk=st.text("-:[]{}&*!|>'\"\\%#?, \n\tUx0", max_size=6))
def test_any_edit_gives_rules_or_a_message(tmp_path_factory, at, junk):
    try:
        rules = read(tmp_path_factory.getbasetemp(), SAMPLE[:at] + junk + SAMPLE[at:])
    except StartError as error:
        assert "hush" not in str(error)
    else:
        assert all(account.secret_key for account in rules.accounts.values())


def test_the_mask_is_no_secret(tmp_path):
    (tmp_path / "acl.yml").write_text('accounts:\n  - accessKey: a\n    secretKey: "******"\n')
    with pytest.raises(StartError, match="line 3: secretKey is the mask"):
        read_rules(tmp_path / "acl.yml")
