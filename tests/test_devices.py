"""The number of devices is fixed when JAX starts, so these tests run in a subprocess."""

import os
import pathlib
import subprocess
import sys


def test_sharding_suite_passes_on_eight_devices():
    test_file = pathlib.Path(__file__).with_name("on_eight_devices.py")
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", test_file]
    assert subprocess.run(command, env=environment, timeout=600).returncode == 0
