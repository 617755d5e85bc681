"""What asv imports. It reaches only numgemm's public names, so it runs against any commit."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The cases lie in the checkout. The numgemm that asv has installed still comes first.
sys.path.append(str(ROOT))
