"""The test suite. conftest.py says how to choose back ends; harness.py how results are checked."""
