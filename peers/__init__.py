"""Ways into the libraries that both the tests and the benchmarks compare numgemm with."""

import os
import sys

# ONNX Runtime and OpenVINO would report their use to their makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
