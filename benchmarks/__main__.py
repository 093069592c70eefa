"""`python -m benchmarks [NAME ...]` runs each named section (default: all) in a subprocess."""

import subprocess
import sys

SECTION_NAMES = (
    *("latency", "capture", "race", "scaling", "interfaces", "features", "soak"),
    *("debugger", "spark", "search"),
    *("reports", "minimize", "inspector", "forecast"),
)

for name in sys.argv[1:] or SECTION_NAMES:
    print(f"\n## {name}\n", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
