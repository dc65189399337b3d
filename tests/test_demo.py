import os
import re
import subprocess
import sys


def test_the_demo_on_a_cpu_says_so_and_shows_speed_and_error():
    environment = {**os.environ, "JAX_PLATFORMS": "cpu", "COLUMNS": "100"}
    command = [sys.executable, "-m", "jax_nuvec"]
    shown = subprocess.check_output(command, env=environment, encoding="utf-8")
    assert re.match(r"cpu; Python 3\.\S+ jax \d", shown)
    assert "runs through lax" in shown
    for dtype, limit in ("f32", 1e-6), ("bf16", 4e-3):
        for library in "jax_nuvec", "XLA":
            row = re.search(rf" {dtype} +{library} +(\S+) +\S+ +\S+× +(\S+)", shown)
            assert float(row[1]) > 0
            assert 0 < float(row[2]) < limit
