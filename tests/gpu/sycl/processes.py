"""Runs a script in a new Python, which inherits no variable."""

import os
import subprocess
import sys
import textwrap


def python(script, **environment):
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", textwrap.dedent(script)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run
