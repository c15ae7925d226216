"""The user's mistakes get one line, and our own faults keep their tracebacks."""

import subprocess
import sys

import pytest

from kvbaton.cli.main import parse

# Each stands in for `listen`, the first thing that the router calls, and ends in a ValueError.
CAUSES = {
    "our check": ("lambda *_: addresses.split_address('nowhere')", 2),
    "a builtin, in our code": ("lambda *_: addresses.split_address('host:' + '1' * 5000)", 1),
    "a library's check": ("lambda *_: ipaddress.ip_address('nowhere')", 1),
}


@pytest.mark.parametrize(("cause", "status"), CAUSES.values(), ids=CAUSES)
def test_a_value_error_is_the_users_mistake_only_if_we_raised_it(cause, status):
    imports = "import ipaddress; from kvbaton.cli import main; from kvbaton.server.protocol import addresses"
    script = f"{imports}; main.listen = {cause}; main.main()"
    done = subprocess.run([sys.executable, "-c", script, "router", "--bootstrap=a:1"], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (status, status == 1), done.stderr
    assert "ValueError" in done.stderr or done.stderr == "kvbaton: 'nowhere' is not HOST:PORT\n"


def test_a_flag_that_does_not_exist_is_not_its_own_hint():
    with pytest.raises(ValueError, match=r"verify does not take --url \(see"):
        parse(["verify", "--url=http://127.0.0.1:1"])
