import sys


def python_calls(function):
    """How many Python functions a call enters, once an earlier call has prepared the way."""
    function()
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call")
