"""Runs tests/sharded/ on 8 virtual devices and on 2 processes; JAX fixes its devices at start.

To run a part by hand: JAX_NUM_CPU_DEVICES=8 pytest tests/sharded/results.py
"""

import concurrent.futures
import json
import socket

import pytest

from tests import cases

pytestmark = [pytest.mark.host_only, pytest.mark.subprocess]

CPU = {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}  # Compiling is the cost.


@pytest.mark.parametrize("parts", [["results"], ["faults", "manual", "plans"]], ids="+".join)
def test_on_8_devices(parts):
    files = [f"tests/sharded/{part}.py" for part in parts]
    cases.run_python("-m", "pytest", "-q", *files, JAX_NUM_CPU_DEVICES="8", **CPU)


def test_compiled_programs():
    arguments = "-m", "pytest", "-q", "tests/sharded/programs.py"
    cases.run_python(*arguments, JAX_NUM_CPU_DEVICES="8", JAX_PLATFORMS="cpu")


def test_on_2_processes():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def run(number):
        arguments = "-m", "tests.sharded.process", port, number
        return cases.run_python(
            *arguments, JAX_NUM_CPU_DEVICES="2", no_grpc_proxy="127.0.0.1", **CPU
        )

    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert all("done" in result.stdout for result in pool.map(run, range(2)))


def test_the_benchmark(tmp_path):
    path = tmp_path / "results.json"
    flags = "--workloads=small", "--devices=4", "--splits=planned", "--seconds=0", f"--json={path}"
    assert "sent MB" in cases.run_python("-m", "bench.sharded", *flags, **CPU).stdout
    alone, sharded = json.loads(path.read_text())["rows"]
    assert alone["sent_bytes"] == 0
    assert sharded["sent_bytes"] == 2 * (32 // 4) * (8 * 64 * 4) * 3 / 4
    assert sharded["held_bytes"] == (alone["held_bytes"] - 4) / 4 + 4
