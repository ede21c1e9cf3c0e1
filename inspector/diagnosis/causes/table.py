"""The detectors for a difference between messages, in the order they are tried."""

from inspector.diagnosis.cause import Cause
from inspector.diagnosis.causes import example_order, history, item_order, json_order, varying, whitespace
from inspector.diagnosis.difference import Difference

_DETECTORS = (whitespace.detect, json_order.detect, example_order.detect, item_order.detect, history.detect)


def classify(difference: Difference) -> Cause:
    return next(filter(None, (detect(difference) for detect in _DETECTORS)), None) or varying.detect(difference)
