"""Export to ONNX. The `onnx` package is not imported until `export_onnx` is called."""

from typing import TYPE_CHECKING

from nnlib._utils.extras import import_extra
from nnlib._utils.files import PathLike
from nnlib.layers.base import Layer

if TYPE_CHECKING:
    from nnlib.export.interface import Example
    from nnlib.runtime.compiled_function import Function


def export_onnx(
    model: "Layer | Function",
    path: PathLike,
    example: "Example | None" = None,
    mask: "Example | None" = None,
    *,
    step: bool = False,
) -> None:
    """Write a model's inference graph as an ONNX file, with dynamic batch and time axes.

    The file computes what `nnlib.predict` or the compiled function returns. An operation without an ONNX equivalent
    raises `NotImplementedError`, and nothing is written. The write is atomic. Weights of about 2 GB or more are
    stored in an external data file in the directory of `path`.

    Parameters
    ----------
    model : Layer or function
        A model, or a result of `nnlib.function` that has no updates.
    path : str or Path
        The file to write. Missing directories are created.
    example : array of shape (rows, ...), or a tuple or dict of them
        An input, as for `nnlib.predict`. It determines the structure, dtypes and feature sizes of the exported
        inputs, which are named `X`, or `X_0`, `X_1`, ..., or by their keys. Optional if `model` is a function.
    mask : array of shape (rows, time) or (rows,), or a tuple or dict of them, optional
        An example mask. If it is not None, the exported model has an input named `mask`.
    step : bool
        Whether to export `model.step` instead: one time step, with the additional inputs `state_0`, `state_1`, ...
        and outputs `next_state_0`, `next_state_1`, .... `example` then has no time axis.

    Examples
    --------
    >>> import onnxruntime
    >>> export_onnx(nnlib.layers.Dense(2, 1, W=[[1], [2]]), "model.onnx", np.zeros((1, 2), "float32"))
    >>> onnxruntime.InferenceSession("model.onnx").run(None, {"X": [[1, 1], [3, 0], [0, 2]]})[0].tolist()
    [[3.0], [3.0], [4.0]]
    """
    import_extra("onnx", "onnx")
    from nnlib.export.exporter import export_interface
    from nnlib.export.interface import describe_function, describe_model
    from nnlib.runtime.compiled_function import Function

    if isinstance(model, Layer):
        export_interface(describe_model(model, example, mask, step), path)
    elif not isinstance(model, Function):
        raise TypeError(f"model must be a Layer or a result of nnlib.function, but is {model!r}.")
    elif mask is not None or step:
        raise TypeError("mask and step apply only to a Layer. A function's mask and state are among its inputs.")
    else:
        export_interface(describe_function(model, example), path)
