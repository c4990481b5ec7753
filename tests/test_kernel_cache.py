"""The on-disk cache of compiled kernels, on a temporary copy of the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ad_companion as adc

INNER_KERNEL = """
from .kernels.simd import broadcast, kernel, reduce_sum

@kernel
def sum_lanes():
    return reduce_sum(broadcast(1))
"""
OUTER_KERNEL = """
from .inner import sum_lanes
from .kernels.simd import LANES, allocating_kernel

@allocating_kernel
def average_lanes():
    return sum_lanes() / LANES
"""
CALL_KERNEL = """
from ad_companion.detectors.outer import average_lanes
print(average_lanes(), len(average_lanes.stats.cache_hits))
"""


@pytest.fixture
def package(tmp_path):
    package_copy = tmp_path / "ad_companion"
    shutil.copytree(Path(adc.__file__).parent, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(Path(__file__).parent.parent / "settings.ini", tmp_path)
    (package_copy / "detectors" / "inner.py").write_text(INNER_KERNEL)
    (package_copy / "detectors" / "outer.py").write_text(OUTER_KERNEL)
    return package_copy


def run_python(code, package):
    """Run `code` in a subprocess whose home directory is `home`, beside `package`. Return its output, split."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    environment["HOME"] = str(package.with_name("home"))
    command = [sys.executable, "-Bc", code]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).split()


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_kernel_is_recompiled_only_after_a_dependency_changes(package):
    assert run_python(CALL_KERNEL, package) == ["1.0", "0"]
    replace_text(package / "detectors" / "kernels" / "threads.py", "MAX_POOL_SIZE = 1024", "MAX_POOL_SIZE = 512")
    assert run_python(CALL_KERNEL, package) == ["1.0", "1"]

    replace_text(package / "detectors" / "inner.py", "broadcast(1)", "broadcast(2)")
    assert run_python(CALL_KERNEL, package) == ["2.0", "0"]

    # The reduction in the intrinsic `reduce_sum` now starts from LANES, which adds 1 to the average.
    replace_text(package / "detectors" / "kernels" / "simd.py", "ir.FloatType()(0)", "ir.FloatType()(LANES)")
    assert run_python(CALL_KERNEL, package) == ["3.0", "0"]


def test_kernels_compile_without_a_writable_cache_directory(package):
    for directory in [path for path in package.rglob("*") if path.is_dir()]:
        (directory / "__pycache__").touch()
    package.with_name("home").touch()
    import_detectors_code = "import ad_companion as adc\n[adc.make_detector(name) for name in adc.list_detectors()]"
    assert run_python(import_detectors_code + CALL_KERNEL, package) == ["1.0", "0"]
    assert not list(package.parent.rglob("*.nbi"))


def test_no_module_bypasses_compile_kernel():
    paths = Path(adc.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if "njit" in path.read_text()] == ["compilation.py"]
