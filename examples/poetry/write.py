"""Generate Song ci for a tune, such as 蝶恋花. This is the command `nnlib-poet`; from Python, call `write_poems`."""

import sys

from nnlib.poetry import run_command

sys.exit(run_command())
