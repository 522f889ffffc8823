"""New interpreters, for what happens once in a process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]


def run_python(script, prelude="", **environment):
    """What `script` prints. It has `np` and `ck`, which are imported after `prelude` has run."""
    parts = [prelude, "import numpy as np; import cukern as ck", script]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(map(textwrap.dedent, parts))],
        cwd=CHECKOUT,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr
    return done.stdout.strip()
