"""The command, and how it shows what was found."""

import asyncio
import dataclasses
from typing import Annotated

from cyclopts import Parameter

from liftmq.cli.common.app import FAILED
from liftmq.cli.common.connection import DEFAULTS, Connection
from liftmq.cli.common.options import Json
from liftmq.cli.common.output import counted, print_json, say
from liftmq.cli.common.times import parse_duration
from liftmq.cli.doctor.findings import Chart, Finding
from liftmq.cli.doctor.group import GroupDoctor


def doctor(
    *,
    topic: str | None = None,
    group: str | None = None,
    watch: Annotated[str, Parameter(metavar="DURATION")] = "12s",
    json: Json = False,
    connection: Connection = DEFAULTS,
) -> int:
    """Walk from the name servers to each broker and back, and name the hop that fails and its remedy.

    Run it where the application runs, with the application's address and key.

    Example: liftmq doctor -n 10.0.0.1:9876 --topic orders --group billing

    Args:
        topic: Check this topic's route, and only its brokers. Nothing is written to it.
        group: Find out why this group is not consuming.
        watch: How long a queue with messages waiting may stand still before it counts as stalled.
    """
    topic = None if topic is None else connection.names.topic(topic)
    group = None if group is None else connection.names.group(group)
    patience_s = parse_duration("--watch", watch)
    settings = connection.settings

    chart = Chart(None if json else _show)

    async def examine() -> None:
        async with GroupDoctor(chart, settings) as examiner:
            brokers = await examiner.examine(topic)
            if group is not None:
                await examiner.examine_group(group, topic, brokers, patience_s)

    asyncio.run(examine())
    findings = chart.findings
    failed = [each for each in findings if each.status == "failed"]
    if json:
        rows = [dataclasses.asdict(each) for each in findings]
        print_json({"ok": not failed, "failed_hop": failed[0].hop if failed else None, "findings": rows})
    else:
        skipped = sum(each.status == "skipped" for each in findings)
        summary = (
            f"{counted(len(failed), 'check')} failed, first at the {failed[0].hop}"
            if failed
            else "Nothing failed"
        )
        print()
        say(summary + (f", and {counted(skipped, 'check')} could not be made." if skipped else "."))
    return FAILED if failed else 0


def _show(finding: Finding) -> None:
    status = "FAILED" if finding.status == "failed" else finding.status
    say(f"{status:8} {finding.hop} {finding.subject}: {finding.detail}")
    if finding.remedy is not None:
        say(f"{'':8} {finding.remedy}")
