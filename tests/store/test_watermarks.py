"""The high watermark is the lower of the durable and the replicated offset, and takes nothing back."""

import pytest

from liftmq.store.watermarks import NO_LIMIT, Watermarks


def test_it_is_the_lower_offset_and_rises_only_with_a_commit():
    marks = Watermarks()
    marks.report_replicated(50)
    marks.report_durable(100)
    assert marks.high_watermark == 50
    marks.report_replicated(NO_LIMIT)
    assert marks.high_watermark == 50
    marks.report_durable(100)
    assert marks.high_watermark == 100


def test_a_lower_report_holds_it_where_it_is():
    marks = Watermarks()
    marks.report_durable(100)
    marks.report_replicated(0)
    marks.report_durable(200)
    assert (marks.high_watermark, marks.replicated_offset, marks.durable_offset) == (100, 100, 200)


def test_a_start_under_failover_takes_it_back_to_what_was_known_to_be_replicated():
    marks = Watermarks()
    marks.report_durable(100)
    marks.restore_replicated(40)
    assert (marks.high_watermark, marks.durable_offset) == (40, 100)


@pytest.mark.parametrize("name", ["high_watermark", "durable_offset", "replicated_offset"])
def test_nobody_assigns_them(name):
    with pytest.raises(AttributeError):
        setattr(Watermarks(), name, 1)
