"""Generation and validation of Song ci and regulated shi, and training of the poetry model."""

from nnlib.poetry.cli import run_command
from nnlib.poetry.evaluation import evaluate_poet
from nnlib.poetry.poet import Poet, write_poems
from nnlib.poetry.report import Report, check_poems
from nnlib.poetry.training import train_poet

__all__ = ["Poet", "Report", "check_poems", "evaluate_poet", "run_command", "train_poet", "write_poems"]
