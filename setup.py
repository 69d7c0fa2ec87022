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
        native = runpy.run_path("bpfsee/native/build.py")
        cpu = sysconfig.get_platform().partition("-")[2]  # _PYTHON_HOST_PLATFORM can set it.
        if not Path("shim/arch", cpu).is_dir():  # Only report and diff work on this CPU.
            return
        for artifact in native["ARTIFACTS"]:
            built = Path(self.build_lib, "bpfsee", "shim", artifact.name)
            native["build"](artifact, built, Path("shim"), cpu)


setup(
    cmdclass={"build_py": BuildWithShim},
    options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}},
    packages=[*find_packages(include=["bpfsee", "bpfsee.*"]), *C_FOLDERS],
    package_dir=C_FOLDERS,
    package_data={
        "": ["py.typed", "*.css", "*.html", "*.js", "*.json", "*.txt"],
        **{package: ["**/*.c", "**/*.h", "**/*.map", "**/*.S"] for package in C_FOLDERS},
    },
)
