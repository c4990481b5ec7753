"""The package without Unix-only modules, as on Windows, and without lazy imports, as on Python 3.12."""

import subprocess
import sys

# Other libraries detect the real platform, so only the package's own imports are blocked.
WITHOUT_UNIX_MODULES = """
import builtins, importlib, sys
from types import SimpleNamespace
from unittest.mock import patch

UNIX_MODULES = {"curses", "fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "syslog", "termios", "tty"}
original_import = builtins.__import__

def import_portable_module(name, globals=None, locals=None, fromlist=(), level=0):
    if name in UNIX_MODULES and (globals or {}).get("__name__", "").startswith("ad_companion"):
        raise ModuleNotFoundError(f"No module named {name!r}")
    return original_import(name, globals, locals, fromlist, level)

builtins.__import__ = import_portable_module
sys.set_lazy_imports_filter(lambda *_: False)
from ad_companion.app.api_reference import PORTABLE_MODULES
for module_name in PORTABLE_MODULES:
    importlib.import_module(module_name)

from ad_companion.studies.bench.timing import get_peak_megabytes
memory_info = SimpleNamespace(rss=100_000_000, peak_wset=321_000_000)
with patch("sys.platform", "win32"), patch("psutil.Process.memory_info", return_value=memory_info):
    print(get_peak_megabytes())
"""


def test_every_module_imports_and_peak_memory_is_reported_without_unix_modules_or_lazy_imports():
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_UNIX_MODULES], text=True).split() == ["321"]


def test_an_older_python_imports_the_detectors_without_the_report_libraries():
    code = """
import sys, types
sys.set_lazy_imports_filter(lambda *_: False)
import pandas, pydantic, sklearn, torch  # these need the real version
sys.modules |= dict.fromkeys(["IPython", "plotly"])
sys.modules["sys"] = types.SimpleNamespace(**vars(sys) | {"version_info": (3, 12)})
import ad_companion
print(ad_companion.make_detector("gdn").type_id)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "gdn"
