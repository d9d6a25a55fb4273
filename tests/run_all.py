"""Step 4's quick tests: no GPU, no download and no training. `make test` runs them all."""

import os
import sys
from pathlib import Path

import pytest

if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    quick = ["envs/test_grounding.py", "manual/test_manual_records.py", "envs/test_shop.py"]
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *quick]))
