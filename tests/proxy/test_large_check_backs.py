"""A broker counts a check-back that it has sent to a proxy, so the proxy must pass each on."""

from harness.servers.deployments import Deployment
from harness.servers.processes import wait_until
from harness.wire.grpc_calls import ok, span
from liftmq.proxy.backend import check_backs

LARGE = b"x" * 600_000


def test_large_half_messages_due_together_are_all_checked_back(mode, tmp_path, connect, topic, monkeypatch):
    with Deployment(mode, tmp_path, transaction_check_max=1) as site:
        pending, unpack = site.brokers["broker-a"].broker.transactions.pending, check_backs.large_body

        def unpack_once_all_are_counted(*given):
            wait_until(lambda: all(half.checks == 1 for half in list(pending.values())))
            return unpack(*given)

        monkeypatch.setattr(check_backs, "large_body", unpack_once_all_are_counted)
        caller = connect(site.grpc_addresses[0])
        soon = {"message_type": 4, "orphaned_transaction_recovery_duration": span(0)}
        sent = {ok(caller.send(topic, LARGE, **soon)).entries[0].message_id for _ in range(4)}
        stream = caller.telemetry()
        stream.as_producer(topic)
        asked = [stream.next().recover_orphaned_transaction_command.message for _ in sent]
        assert {half.system_properties.message_id for half in asked} == sent
        assert all(half.body == LARGE for half in asked)
        caller.close()
