"""Installs the package with pip, offline, into virtual environments that cannot import the checkout."""

import os
import shutil
import site
import subprocess
import sysconfig
import venv
from functools import cache
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
OFFLINE_PIP_OPTIONS = (
    "--quiet",
    "--disable-pip-version-check",
    "--no-cache-dir",
    "--no-index",
    "--no-deps",
    "--no-build-isolation",
)


class VirtualEnvironment(NamedTuple):
    directory: Path

    @classmethod
    def create(cls, directory):
        """Imports dependencies from our site-packages, but ignores its .pth files and so the editable install."""
        venv.create(directory, symlinks=True)
        environment = cls(directory)
        (environment.package_directory.parent / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        return environment

    @property
    def package_directory(self):
        return Path(sysconfig.get_path("purelib", "venv", {"base": self.directory})) / "mobility"

    def get_executable(self, name):
        return self.directory / "bin" / name

    def run(self, name, *arguments):
        variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        return subprocess.check_output(
            [self.get_executable(name), *arguments], cwd=self.directory, env=variables, text=True
        )

    def run_pip(self, command, *arguments):
        self.run("python", "-m", "pip", command, *OFFLINE_PIP_OPTIONS, *arguments)

    def install(self, requirement):
        self.run_pip("install", "--ignore-installed", "--no-compile", requirement)


def copy_checkout(directory):
    """Copies the top-level files and Python packages. A build in the checkout would include stale build output."""
    directory.mkdir()
    for path in ROOT.iterdir():
        # In a linked worktree, .git is a file. With a copy of it, git would commit to the checkout's own branch.
        if path.name == ".git":
            continue
        if path.is_file():
            shutil.copy(path, directory)
        elif any(path.glob("*.py")):
            shutil.copytree(path, directory / path.name, ignore=shutil.ignore_patterns("__pycache__"))
    return directory


@cache
def install_from_wheel(base_directory):
    environment, source = (
        VirtualEnvironment.create(base_directory / "from-wheel"),
        copy_checkout(base_directory / "wheel-source"),
    )
    environment.run_pip("wheel", "--wheel-dir", base_directory / "wheels", source)
    shutil.rmtree(source)
    environment.install(*(base_directory / "wheels").iterdir())
    return environment


def install_from_git(base_directory):
    environment, source = (
        VirtualEnvironment.create(base_directory / "from-git"),
        copy_checkout(base_directory / "git-source"),
    )
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    variables = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in (["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "All"]):
        subprocess.run([*git, *command], env=variables, check=True)
    environment.install(f"git+{source.as_uri()}")
    shutil.rmtree(source)
    return environment


def copy_kernel_cache(environment):
    """Copies numba's cache from the checkout. numba reuses it if each source file's content is equal."""
    for cache_file in (ROOT / "mobility").rglob("*.nb[ic]"):
        destination = environment.package_directory / cache_file.relative_to(ROOT / "mobility")
        if destination.parents[1].is_dir():
            destination.parent.mkdir(exist_ok=True)
            shutil.copy(cache_file, destination)
