"""The test suite. conftest.py says how to choose back ends; harness.py how results are checked."""

import os

# Several workers share few cores, and threads that spin while they wait would take most of the time.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
