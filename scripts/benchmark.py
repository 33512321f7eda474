"""Times the layers and the decoders against their peers. See docs/benchmarks.md."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.report import main

if __name__ == "__main__":
    main()
