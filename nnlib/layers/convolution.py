"""Convolution over sequences, images and volumes, of shape (batch, *positions, channels)."""

import pytensor.tensor as T
from pytensor.scalar import upcast
from pytensor.tensor import TensorVariable as Tensor

from nnlib._utils.validation import check_choice, check_int
from nnlib.initializers import Constant, GlorotUniform
from nnlib.layers.activations import Activation, get_activation
from nnlib.layers.base import Weight
from nnlib.layers.sliding_window import Sizes, SlidingWindowLayer
from nnlib.ops.convolution import Convolution, WindowSpec
from nnlib.ops.graph_utils import apply_op, promote_dtype


class ConvolutionLayer(SlidingWindowLayer):
    n_in: int
    n_out: int

    def __init__(
        self,
        n_in: int,
        n_out: int,
        kernel_size: Sizes,
        activation: Activation | str | None = None,
        *,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        W: Weight = GlorotUniform(),
        b: Weight | None = Constant(),
    ) -> None:
        self.n_in = check_int("n_in", n_in)
        self.n_out = check_int("n_out", n_out)
        self.kernel_size = self.expand_sizes("kernel_size", kernel_size)
        self.stride = self.expand_sizes("stride", stride)
        if isinstance(padding, str):
            self.padding: tuple[int, ...] | str = check_choice("padding", padding, ["valid", "same", "causal"])
        else:
            self.padding = self.expand_sizes("padding", padding, minimum=0)
        self.dilation = self.expand_sizes("dilation", dilation)
        self.groups = check_int("groups", groups)
        if n_in % groups or n_out % groups:
            raise ValueError(f"groups ({groups}) must divide both n_in ({n_in}) and n_out ({n_out}).")
        self.activation = None if activation is None else get_activation(activation)
        self.W = self.weight(W, (*self._get_channel_shape(), *self.kernel_size), "W")
        self.b = None if b is None else self.weight(b, (self.n_out,), "b")

    def _get_channel_shape(self) -> tuple[int, int]:
        return self.n_out, self.n_in // self.groups

    def _build_kernel(self) -> Tensor:
        return self.W

    def get_window_specs(self) -> tuple[WindowSpec, ...]:
        specs = []
        for index, (size, stride, dilation) in enumerate(
            zip(self.kernel_size, self.stride, self.dilation, strict=True)
        ):
            total_padding = (size - 1) * dilation
            padding_by_mode = {
                "valid": (0, 0),
                "same": (total_padding // 2, total_padding - total_padding // 2),
                "causal": (total_padding, 0),
            }
            before, after = (
                padding_by_mode[self.padding] if isinstance(self.padding, str) else (self.padding[index],) * 2
            )
            specs.append(WindowSpec(size, stride, before, after, dilation))
        return tuple(specs)

    def apply_window_op(self, x: Tensor, mask: Tensor | None) -> Tensor:
        operands = [promote_dtype(operand, upcast(x.dtype, self.W.dtype)) for operand in (x, self._build_kernel())]
        (y,) = apply_op(Convolution, operands, axes=self.get_window_specs(), groups=self.groups)
        y = T.specify_shape(y, (*[None] * (y.ndim - 1), self.n_out))
        y = y if self.b is None else y + self.b
        return y if self.activation is None else self.activation(y)


class Conv1D(ConvolutionLayer):
    """A 1D convolution, from (batch, time, n_in) to (batch, time', n_out).

    With ⋆ denoting cross-correlation (the kernel is not flipped)::

        y = activation(x ⋆ W + b)
        output_size = (size + 2 · padding - dilation · (kernel_size - 1) - 1) // stride + 1

    With `padding="causal"`, no output depends on a later time step. With a mask, the output for each sequence equals
    its output without padding.

    Parameters
    ----------
    n_in, n_out : int
        The numbers of input and output channels.
    kernel_size : int
        The size of the kernel.
    activation : callable, str or None
        A function of one tensor, the name of one in `nnlib.layers`, or None for no activation.
    stride : int
        The distance between consecutive windows.
    padding : int, or str
        The number of zeros on each side. "same" preserves the size at stride 1, "causal" does so with leading zeros
        only, and "valid" is 0.
    dilation : int
        The distance between kernel elements.
    groups : int
        The number of independent channel groups. `groups=n_in` selects a depthwise convolution.
    W : initializer, array or variable of shape (n_out, n_in / groups, kernel_size)
        The kernel, Glorot uniform by default.
    b : initializer, array or variable of shape (n_out,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> nnlib.predict(Conv1D(1, 1, 2, W=[[[-1, 1]]]), [[[1.0], [4.0], [9.0]]]).ravel()
    array([3., 5.], dtype=float32)
    """

    rank = 1


class Conv2D(ConvolutionLayer):
    """A 2D convolution, from (batch, height, width, n_in) to (batch, height', width', n_out).

    With ⋆ denoting cross-correlation (the kernel is not flipped)::

        y = activation(x ⋆ W + b)
        output_size = (size + 2 · padding - dilation · (kernel_size - 1) - 1) // stride + 1

    Parameters
    ----------
    n_in, n_out : int
        The numbers of input and output channels.
    kernel_size : int or pair of int
        The size of the kernel.
    activation : callable, str or None
        A function of one tensor, the name of one in `nnlib.layers`, or None for no activation.
    stride : int or pair of int
        The distance between consecutive windows.
    padding : int or pair of int, or str
        The number of zeros on each side. "same" preserves the size at stride 1, "causal" does so with leading zeros
        only, and "valid" is 0.
    dilation : int or pair of int
        The distance between kernel elements.
    groups : int
        The number of independent channel groups. `groups=n_in` selects a depthwise convolution.
    W : initializer, array or variable of shape (n_out, n_in / groups, kernel_height, kernel_width)
        The kernel, Glorot uniform by default.
    b : initializer, array or variable of shape (n_out,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> Conv2D(3, 4, 3)(np.ones((2, 8, 8, 3), "float32")).type.shape
    (2, 6, 6, 4)
    """

    rank = 2


class Conv3D(ConvolutionLayer):
    """A 3D convolution, from (batch, depth, height, width, n_in) to (batch, depth', height', width', n_out).

    With ⋆ denoting cross-correlation (the kernel is not flipped)::

        y = activation(x ⋆ W + b)
        output_size = (size + 2 · padding - dilation · (kernel_size - 1) - 1) // stride + 1

    Parameters
    ----------
    n_in, n_out : int
        The numbers of input and output channels.
    kernel_size : int or triple of int
        The size of the kernel.
    activation : callable, str or None
        A function of one tensor, the name of one in `nnlib.layers`, or None for no activation.
    stride : int or triple of int
        The distance between consecutive windows.
    padding : int or triple of int, or str
        The number of zeros on each side. "same" preserves the size at stride 1, "causal" does so with leading zeros
        only, and "valid" is 0.
    dilation : int or triple of int
        The distance between kernel elements.
    groups : int
        The number of independent channel groups. `groups=n_in` selects a depthwise convolution.
    W : initializer, array or variable of shape (n_out, n_in / groups, kernel_depth, kernel_height, kernel_width)
        The kernel, Glorot uniform by default.
    b : initializer, array or variable of shape (n_out,)
        The bias, zeros by default. None omits it.

    Examples
    --------
    >>> Conv3D(3, 4, 3)(np.ones((2, 5, 8, 8, 3), "float32")).type.shape
    (2, 3, 6, 6, 4)
    """

    rank = 3


class _TransposedConvolution(ConvolutionLayer):
    def __init__(
        self,
        n_in: int,
        n_out: int,
        kernel_size: Sizes,
        activation: Activation | str | None = None,
        *,
        output_padding: Sizes = 0,
        **settings: Sizes | str | Weight | None,
    ) -> None:
        super().__init__(n_in, n_out, kernel_size, activation, **settings)  # type: ignore[arg-type]
        self.output_padding = self.expand_sizes("output_padding", output_padding, minimum=0)

    def _get_channel_shape(self) -> tuple[int, int]:
        return self.n_in, self.n_out // self.groups

    def _build_kernel(self) -> Tensor:
        grouped_kernel = self.W.reshape((self.groups, -1, self.n_out // self.groups, *self.kernel_size))
        kernel = grouped_kernel.swapaxes(1, 2).reshape((self.n_out, -1, *self.kernel_size))
        return T.flip(kernel, list(range(2, kernel.ndim)))

    def get_window_specs(self) -> tuple[WindowSpec, ...]:
        specs = []
        for spec, output_padding in zip(super().get_window_specs(), self.output_padding, strict=True):
            before = spec.dilated_size - 1 - spec.before
            after = spec.dilated_size - 1 - spec.after + output_padding
            if self.padding in ("same", "causal"):
                if self.padding == "causal":
                    before, after = after - output_padding, before + output_padding
                after += spec.stride - 1
            specs.append(WindowSpec(spec.size, 1, before, after, spec.dilation, input_dilation=spec.stride))
        return tuple(specs)


class ConvTranspose1D(_TransposedConvolution):
    """The transpose of `Conv1D`, which upsamples from (batch, time, n_in) to (batch, time', n_out).

    Along each spatial axis::

        output_size = (size - 1) · stride - 2 · padding + dilation · (kernel_size - 1) + 1 + output_padding

    With `padding="same"`, the output size is `size · stride + output_padding`.

    Parameters
    ----------
    n_in, n_out : int
        The numbers of input and output channels.
    kernel_size : int
        The size of the kernel.
    activation : callable, str or None
        A function of one tensor, the name of one in `nnlib.layers`, or None for no activation.
    output_padding : int
        Added to the output size.
    **settings
        `stride`, `padding`, `dilation`, `groups`, `W` and `b`, as for `Conv1D`. `W` is the kernel of the
        corresponding forward convolution, of shape (n_in, n_out / groups, kernel_size).

    Examples
    --------
    >>> ConvTranspose1D(3, 4, 2, stride=2)(np.ones((2, 8, 3), "float32")).type.shape
    (2, 16, 4)
    """

    rank = 1


class ConvTranspose2D(_TransposedConvolution):
    """The transpose of `Conv2D`, which upsamples from (batch, height, width, n_in) to (batch, height', width', n_out).

    Along each spatial axis::

        output_size = (size - 1) · stride - 2 · padding + dilation · (kernel_size - 1) + 1 + output_padding

    With `padding="same"`, the output size is `size · stride + output_padding`.

    Parameters
    ----------
    n_in, n_out : int
        The numbers of input and output channels.
    kernel_size : int or pair of int
        The size of the kernel.
    activation : callable, str or None
        A function of one tensor, the name of one in `nnlib.layers`, or None for no activation.
    output_padding : int or pair of int
        Added to the output size.
    **settings
        `stride`, `padding`, `dilation`, `groups`, `W` and `b`, as for `Conv2D`. `W` is the kernel of the
        corresponding forward convolution, of shape (n_in, n_out / groups, kernel_height, kernel_width).

    Examples
    --------
    >>> ConvTranspose2D(3, 4, 2, stride=2)(np.ones((2, 8, 8, 3), "float32")).type.shape
    (2, 16, 16, 4)
    """

    rank = 2
