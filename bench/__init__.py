"""The benchmark: `python -m bench --help`. docs/benchmarks.md describes the method."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads this as it loads
