import pytest

from minigen.cli import main


@pytest.fixture
def command(folder, capsys):
    def run(name, *arguments):
        status = main([name, *(["--model", str(folder)] if name != "dfa" else []), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run
