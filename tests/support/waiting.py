import time

PATIENCE_SECONDS = 180


def wait_for(condition, every=0.03, patience=PATIENCE_SECONDS):
    """Return the condition's first true value. The deadline only ends a test that is stuck."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never came true."
        time.sleep(every)
    return value
