from types import SimpleNamespace
from unittest.mock import patch

import pytest

from common.rpc.protocol import Timed
from router.telemetry.timeline import MAX_SPANS, Timeline


def node(name):
    return SimpleNamespace(status=SimpleNamespace(id=name, role="prefill"))


def test_clocks_that_disagree_and_a_late_message_shift_no_span():
    timeline = Timeline()
    with patch("time.monotonic", side_effect=[100, 103, 104.001, 105.001]):
        attempt = timeline.begin("attempt")
        timeline.add(node("ahead"), Timed(0, "late", 9001, 9002, 9002, {}), attempt)
        timeline.add(node("ahead"), Timed(0, "prompt", 9003, 9004, 9004, {}), attempt)
        timeline.add(node("behind"), Timed(0, "other", 4, 5, 5, {}), attempt)
    assert [span.start_s for span in timeline.spans()] == pytest.approx([100, 101.001, 103.001, 104.001], abs=1e-6)


def test_a_timeline_is_bounded():
    timeline = Timeline()
    attempt = timeline.begin("attempt")
    for _ in range(MAX_SPANS + 4):
        timeline.add(node("a"), Timed(0, "prefill", 0, 1, 1, {}), attempt)
    assert (len(timeline.spans()), timeline.dropped) == (MAX_SPANS, 5)
