import os
import shutil

import pytest


def program(name):
    """Its path. Without it the test is skipped, except in CI, which installs it."""
    if not (path := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Install {name}.")
    return path
