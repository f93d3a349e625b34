import time

PATIENCE_SECONDS = 180


def wait_for(condition):
    """Return the condition's first true value. The deadline only ends a test that is stuck."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(0.03)
    return value
