"""The part of the packaging that setup.cfg can't express."""

import runpy
import sysconfig
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

# These top-level folders of C are installed inside the package; see bpfsee/sources.py.
C_FOLDERS = {"bpfsee.bpf": "bpf", "bpfsee.shim": "shim"}


class BuildWithShim(build_py):
    def run(self):
        super().run()
        if self.editable_mode:  # a checkout builds its shim on first use
            return
        shim = runpy.run_path("bpfsee/faults/build.py")
        shim["build"](Path(self.build_lib, "bpfsee", "shim", shim["LIBRARY_NAME"]), Path("shim"))


setup(
    cmdclass={"build_py": BuildWithShim},
    options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}},
    packages=[*find_packages(include=["bpfsee", "bpfsee.*"]), *C_FOLDERS],
    package_dir=C_FOLDERS,
    package_data={
        "": ["py.typed", "*.css", "*.html", "*.js", "*.json", "*.txt"],
        **{package: ["**/*.c", "**/*.h"] for package in C_FOLDERS},
    },
)
