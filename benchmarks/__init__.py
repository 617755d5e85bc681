"""numgemm beside NumPy, PyTorch and oneDNN. Run ``python -m benchmarks --help``, or asv."""

import sys
from pathlib import Path

# asv imports this folder alone, and the cases need `peers` too. An installed numgemm still comes first.
sys.path.append(str(Path(__file__).parents[1]))
