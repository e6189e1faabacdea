import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(tmp_path):
    """Runs Python in an empty folder, outside the checkout."""

    def run(*arguments, interpreter=sys.executable, status=0):
        env = {**os.environ, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
        command = [str(interpreter), *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run
