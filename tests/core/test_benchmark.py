import json
import subprocess
import sys
from pathlib import Path


def test_the_benchmark_runs_and_writes_its_figures(tmp_path):
    output = tmp_path / "figures.json"
    command = [sys.executable, "-m", "bench", "throughput", "sockets", "--size", "0.005", "--output", output]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    figures = json.loads(output.read_text())
    assert figures["throughput"].keys() == {"unit", "forward", "drain", "empty_poll", "bare_publish", "live"}
    assert figures["sockets"]["reconnected"]["got_their_mail"] == figures["sockets"]["idle"]["count"] == 50
