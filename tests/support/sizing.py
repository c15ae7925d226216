import re

from kvbaton.cli.dry_run import dry_run
from kvbaton.cli.flags import OptionReader


def sizes(*flags):
    """The first number on each line of `kvbaton worker --dry-run`."""
    report = dry_run(OptionReader("worker").read(["--dry-run", *flags]))
    print(report)
    lines = report.splitlines()
    return {line[:18].strip(): float(re.search(r"[\d,.]+", line[18:])[0].replace(",", "")) for line in lines}
