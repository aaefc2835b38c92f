"""Finding the examples in the README and the docs, and running them as a reader would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from cachewall.tenants.keys import hash_key
from tests.support.servers import eventually, free_port, process, status_of

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])

# The docs show a shortened hash where the reader pastes their own. Tests paste that of this key.
EXAMPLE_KEY = "cw_the-key-of-an-example"
_SHORTENED_HASH = "sha256:9f2c..."


def examples(page, language):
    """Return the text of each code block of that language on a page."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def with_example_hash(text):
    """Return a YAML example with a whole hash, that of `EXAMPLE_KEY`, in place of the shortened one."""
    return text.replace(_SHORTENED_HASH, hash_key(EXAMPLE_KEY))


def shell(script, replaced=None):
    """Return the command that runs an example with this environment's `cachewall`, after replacing its addresses."""
    for old, new in (replaced or {}).items():
        assert old in script
        script = script.replace(old, str(new))
    return ["env", f"PATH={Path(sys.executable).parent}:{os.environ['PATH']}", "bash", "-ec", script]


def run_example(script, replaced=None, **options):
    """Run a shell example, which must succeed, and return its output."""
    done = subprocess.run(shell(script, replaced), capture_output=True, text=True, timeout=240, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Walkthrough:
    """Follows the steps of a tutorial or a guide in a folder. Each step is found by some text that only it contains.

    The gateway's two ports are replaced by free ones, and each key of `replacements` by its value.
    """

    def __init__(self, page, folder, replacements=None):
        self.page = page
        self.folder = folder
        self.log = folder / "gateway.log"
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        self._replacements = {
            "127.0.0.1:8080": address,
            "127.0.0.1:8081": f"127.0.0.1:{free_port()}",
            **(replacements or {}),
        }

    def localize(self, text):
        """Return the text with this test's addresses in place of the page's."""
        for old, new in self._replacements.items():
            text = text.replace(old, new)
        return text

    def step(self, language, containing):
        """Return the one code block of that language which contains the text."""
        [block] = [block for block in examples(self.page, language) if containing in block]
        return self.localize(block)

    def write(self, name):
        """Write the YAML example whose first line is a comment with this file's name."""
        text = with_example_hash(self.step("yaml", f"# {name}\n"))
        assert "https://" not in text, "a test must not point a gateway at a real provider"
        (self.folder / name).write_text(text)

    def run(self, containing, **variables):
        """Run a shell step with these environment variables, and return its output."""
        return run_example(self.step("sh", containing), cwd=self.folder, env=os.environ | variables)

    @contextmanager
    def serving(self, containing):
        """Run the step that starts the gateway, and stop it with Ctrl-C when the block ends."""
        command = shell(self.step("sh", containing))
        with process(command, self.log, cwd=self.folder, start_new_session=True) as child:
            eventually(lambda: child.poll() is not None or status_of(f"{self.url}/readyz") == 200, timeout=240)
            assert child.poll() is None, self.log.read_text()
            try:
                yield
            finally:
                os.killpg(child.pid, signal.SIGINT)
                child.wait(60)

    def has_logged(self, containing):
        """Return whether the gateway's log has the sample of output that contains this text."""
        return self.step("text", containing).strip() in self.log.read_text()
