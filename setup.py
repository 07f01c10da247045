"""What pyproject.toml cannot say: stress/ ships as ftsafe.stress, and two start-up files sit beside the package."""

from pathlib import Path

from setuptools import find_namespace_packages, setup
from setuptools.command.build_py import build_py


class BuildWithStartupFiles(build_py):
    def run(self) -> None:
        super().run()
        # An editable wheel discards build_lib and keeps what is written to install_lib.
        folder = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        self.mkpath(folder)
        for file in Path("startup").iterdir():
            self.copy_file(str(file), str(Path(folder, file.name)))


def packages_under(folder: str, name: str) -> list[str]:
    return [name, *(f"{name}.{found}" for found in find_namespace_packages(folder, exclude=["*__pycache__"]))]


setup(
    packages=packages_under("ftsafe", "ftsafe") + packages_under("stress", "ftsafe.stress"),
    package_dir={"ftsafe": "ftsafe", "ftsafe.stress": "stress"},
    package_data={"": ["py.typed", "*.toml", "*.html", "*.css", "*.c"]},
    cmdclass={"build_py": BuildWithStartupFiles},
)
