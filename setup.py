"""The part of the packaging that setup.cfg can't express."""

from setuptools import find_packages, setup

# These top-level folders of C are installed inside the package; see bpfsee/sources.py.
C_FOLDERS = {"bpfsee.bpf": "bpf", "bpfsee.shim": "shim"}

setup(
    packages=[*find_packages(include=["bpfsee", "bpfsee.*"]), *C_FOLDERS],
    package_dir=C_FOLDERS,
    package_data={
        "": ["py.typed", "*.css", "*.html", "*.js", "*.json", "*.txt"],
        **{package: ["**/*.c", "**/*.h"] for package in C_FOLDERS},
    },
)
