"""The examples in the README and the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def shell(script, replaced=None):
    """The command that runs an example, with this environment's `cachewall` and with `replaced` for its addresses."""
    for old, new in (replaced or {}).items():
        assert old in script
        script = script.replace(old, str(new))
    return ["env", f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}", "bash", "-ec", script]


def run_example(script, replaced=None, **options):
    done = subprocess.run(shell(script, replaced), capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
