"""What ten times the epochs, or ten times the data, add to the CPU time of `torchstray dry-run`."""

import os
import resource
import subprocess
import sys
from pathlib import Path

JOB = Path(__file__).with_name("jobs") / "image_classifier.py"
EPOCHS, IMAGES = 90, 1_281_167
MOST_RATIO = 1.5


def cpu_seconds(epochs: int, images: int) -> float:
    def so_far() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start = so_far()
    command = [sys.executable, "-m", "torchstray", "dry-run", str(JOB), str(epochs), str(images)]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True, capture_output=True)
    return so_far() - start


def main() -> int:
    base = cpu_seconds(EPOCHS, IMAGES)
    print(f"{EPOCHS} epochs of {IMAGES:,} images: {base:.1f} s")
    ratios = {
        "epochs": cpu_seconds(10 * EPOCHS, IMAGES) / base,
        "data": cpu_seconds(EPOCHS, 10 * IMAGES) / base,
    }
    for name, ratio in ratios.items():
        print(f"ten times the {name}: {ratio:.2f}x (at most {MOST_RATIO}x)")
    return int(max(ratios.values()) > MOST_RATIO)


if __name__ == "__main__":
    sys.exit(main())
