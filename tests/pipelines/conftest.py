import sys

import pytest

from mobility.cli.main import main


@pytest.fixture
def run_command(work_directory, monkeypatch, capsys):
    """Runs a command line in the test module's `work_directory` fixture, and returns its output."""

    def run_command(command_line, exit_code=0):
        monkeypatch.chdir(work_directory)
        monkeypatch.setattr(sys, "argv", ["mobility", *command_line.split()])
        with pytest.raises(SystemExit) as system_exit:
            main()
        output = "".join(capsys.readouterr())
        assert system_exit.value.code == exit_code, output
        return output

    return run_command
