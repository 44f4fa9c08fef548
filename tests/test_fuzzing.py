import json
import subprocess
import sys

import pytest

from tests.support import DATA


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")
@pytest.mark.slow
def test_damaged_files_end_in_results_or_clear_errors():
    command = [sys.executable, "-m", "tests.fuzzing", "40", "0"]
    done = subprocess.run(command, cwd=DATA.parents[1], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "FAULT" not in done.stdout, done.stdout
    outcomes = json.loads(done.stdout)
    assert outcomes["refused"] > outcomes["read"] > 10
