"""Checks the files that pip installs. tests/runtime/test_embedded.py runs the demo from the wheel."""

from tests.deploy.installs import ROOT, install_from_git, install_from_wheel


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(directory): path.read_bytes() for path in paths if not path.name.startswith(".")}


def test_a_wheel_and_a_git_install_contain_the_whole_package_and_nothing_else(tmp_path, tmp_path_factory):
    for environment in (install_from_wheel(tmp_path_factory.getbasetemp()), install_from_git(tmp_path)):
        assert read_files(environment.package_directory) == read_files(ROOT / "mobility")
        installed_names = {
            path.name for path in environment.package_directory.parent.iterdir() if path.suffix != ".dist-info"
        }
        assert installed_names == {"mobility", "dependencies.pth"}
        import_path = environment.run("python", "-c", "import mobility; print(*mobility.__path__)")
        assert import_path.strip() == str(environment.package_directory)
        assert "Simulate a city" in environment.run("mobility", "demo", "--help")
