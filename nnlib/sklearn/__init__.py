"""Neural networks as scikit-learn estimators. This module needs nnlib's `sklearn` extra."""

try:
    import sklearn  # noqa: F401
except ImportError:
    raise ImportError("nnlib.sklearn needs scikit-learn. Install it, or nnlib's 'sklearn' extra.") from None

from nnlib.sklearn.classifier import Classifier
from nnlib.sklearn.regressor import Regressor

__all__ = ["Classifier", "Regressor"]
