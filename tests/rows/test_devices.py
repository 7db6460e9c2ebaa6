"""Several devices, and several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("on_devices.py")


@pytest.mark.slow
def test_four_devices():
    subprocess.run([sys.executable, SCRIPT], check=True, timeout=1200)


@pytest.mark.slow
def test_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    processes = [
        subprocess.Popen([sys.executable, SCRIPT, port, rank], env=direct) for rank in "01"
    ]
    try:
        assert [process.wait(1200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
