"""High-level training, evaluation and prediction, which build the graphs for a model."""

from nnlib.training.callbacks import Callback, CSVLogger, EarlyStopping, ReduceOnPlateau, Run, TensorBoard
from nnlib.training.fitting import fit
from nnlib.training.inference import evaluate, predict
from nnlib.training.minimization import minimize_lbfgs
from nnlib.training.summaries import summary

__all__ = [
    "CSVLogger",
    "Callback",
    "EarlyStopping",
    "ReduceOnPlateau",
    "Run",
    "TensorBoard",
    "evaluate",
    "fit",
    "minimize_lbfgs",
    "predict",
    "summary",
]
