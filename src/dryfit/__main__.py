"""``python -m dryfit job.yaml`` is ``dryfit run job.yaml``; a command name works here too."""

import sys

from dryfit.cli.main import COMMANDS, main

if __name__ == "__main__":
    words = sys.argv[1:]
    main(words if not words or words[0] in (*COMMANDS, "--version") else ["run", *words])
