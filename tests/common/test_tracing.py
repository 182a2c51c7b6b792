"""Several observers share one trace function."""

import sys

from harness.common import tracing


def watched():
    value = 1
    return value + 1


def recorder(events):
    def follow(frame, event, argument):
        events.append((event, argument))
        return follow

    return lambda frame: follow if frame.f_code is watched.__code__ else None


def test_an_inner_observer_does_not_hide_an_outer_one():
    outer, inner, before = [], [], sys.gettrace()
    with tracing.observing(recorder(outer)):
        with tracing.observing(recorder(inner)):
            watched()
            with tracing.paused():
                watched()
        watched()
    assert inner == [("line", None), ("line", None), ("return", 2)]
    assert outer == 2 * inner
    assert sys.gettrace() is before


def test_an_observer_can_tell_that_other_code_took_the_trace_function():
    observer = recorder([])
    with tracing.observing(observer):
        assert tracing.is_observing(observer)
        sys.settrace(lambda *_: None)
        assert not tracing.is_observing(observer)
