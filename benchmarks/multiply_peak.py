"""Builds and runs multiply_peak.cpp."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np


def multiply_peaks() -> tuple[float, float]:
    """GMAC/s of one core, for fp32 and int8: the best of many runs, as a shared host has slow spells."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_suffix(".cpp"), Path(folder, "peak")
        subprocess.run(
            [os.environ.get("CXX", "c++"), "-O2", "-march=native", source, "-o", program], check=True
        )
        runs = [list(map(float, subprocess.check_output([program]).split())) for _ in range(25)]
    fp32, int8 = np.max(runs, axis=0)
    return fp32, int8
