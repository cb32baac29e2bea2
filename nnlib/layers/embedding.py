"""The embedding layer."""

import pytensor.tensor as T
from pytensor.compile import SharedVariable
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from nnlib._utils.validation import check_int
from nnlib.initializers import Initializer, Uniform
from nnlib.layers.base import Layer, Weight
from nnlib.metadata import get_metadata
from nnlib.ops.assertions import assert_ids, escape_braces
from nnlib.ops.masks import apply_mask, to_mask


class Embedding(Layer):
    """An embedding lookup, `W[ids]`, from shape (...) to (..., dim).

    To tie an output layer to `W`, use `Logistic(dim, vocab_size, W=embedding.W.T)`.

    Parameters
    ----------
    vocab_size : int
        The number of ids.
    dim : int
        The size of each vector.
    W : initializer, array or variable of shape (vocab_size, dim)
        The embedding matrix, drawn from U(-1, 1) by default.
    trainable : bool
        False freezes `W`.
    padding_id : int, optional
        An id whose row no optimizer updates. The row is initialized to zero if `W` is an initializer. It does not
        create a mask.
    name : str, optional
        The name of the layer in error messages.

    Examples
    --------
    >>> nnlib.predict(Embedding(3, 2, W=[[0, 0], [1, 2], [3, 4]]), [2, 1])
    array([[3., 4.],
           [1., 2.]], dtype=float32)
    """

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        *,
        W: Weight = Uniform(-1, 1),
        trainable: bool = True,
        padding_id: int | None = None,
        name: str | None = None,
    ) -> None:
        self.vocab_size = check_int("vocab_size", vocab_size)
        self.dim = check_int("dim", dim)
        self.padding_id = None if padding_id is None else check_int("padding_id", padding_id, minimum=0)
        self.name = name
        if (self.padding_id or 0) >= vocab_size:
            raise ValueError(f"padding_id is {padding_id}, but must be less than vocab_size ({vocab_size}).")
        self.W = self.weight(W, (self.vocab_size, self.dim), "W")
        if (not trainable or padding_id is not None) and not isinstance(self.W, SharedVariable):
            raise ValueError(
                "trainable=False and padding_id require W to be a shared variable, but W is an expression."
            )
        if not trainable:
            self.freeze()
        if padding_id is not None:
            get_metadata(self.W).frozen_row = self.padding_id
            if isinstance(W, Initializer):
                self.W.get_value(borrow=True)[padding_id] = 0

    def apply(self, x: TensorVariable, mask: TensorVariable | None = None) -> TensorVariable:
        if mask is not None:
            mask = to_mask(mask, x, min(mask.ndim, x.ndim))
        layer_name = f"Embedding '{escape_braces(self.name)}'" if self.name else "Embedding"
        message = layer_name + " got id {}, but valid ids are 0 to {}. Was the text encoded with another vocabulary?"
        ids = assert_ids(apply_mask(x, mask), self.vocab_size, message)
        vectors = self.W[ids.ravel()].reshape((*ids.shape, self.dim))
        if self.padding_id is not None:
            vectors = T.switch(T.eq(ids, self.padding_id)[..., None], disconnected_grad(vectors), vectors)
        return apply_mask(vectors, mask)
