"""What it costs to dry-run a 70B model on 64 GPUs. The target is under 3 GiB resident."""

import resource
import subprocess
import sys
from pathlib import Path

JOB = Path(__file__).with_name("jobs") / "llama_70b_fsdp2.py"
MOST_GIB = 3


def main() -> None:
    options = ["--gpus", "64", "--gpu-model", "H100"]
    subprocess.run([sys.executable, "-m", "torchstray", "dry-run", *options, JOB], check=True)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    resident = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(f"{usage.ru_utime + usage.ru_stime:.0f} CPU seconds, {resident:.2f} GiB resident at the peak")
    if resident >= MOST_GIB:
        sys.exit(f"That misses the target of {MOST_GIB} GiB.")


if __name__ == "__main__":
    main()
