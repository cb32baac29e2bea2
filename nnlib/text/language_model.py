"""A recurrent language model."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nnlib import random
from nnlib._utils.validation import check_int, check_non_negative, check_positive, check_positive_fraction
from nnlib.initializers import Uniform
from nnlib.layers import LSTM, Dense, Dropout, Embedding, Layer, Logistic, Sequential
from nnlib.layers.base import Weight
from nnlib.metrics import perplexity
from nnlib.runtime import function
from nnlib.text.batches import pad
from nnlib.text.sampling import Constraint, SamplingConfig, build_generation_graph
from nnlib.text.smc_sampling import build_step_graph, sample_with_constraint
from nnlib.text.vocabulary import Vocabulary
from nnlib.training.function_cache import get_cached_function

if TYPE_CHECKING:
    from nnlib.runtime.compiled_function import Function

_MIN_PADDED_LENGTH = 16


class LanguageModel(Sequential):
    """An embedding, a recurrent stack and a softmax that predict the next token.

    The model maps ids of shape (batch, time) to probabilities of shape (batch, time, vocabulary). Train it with
    `fit(model, Lanes(ids))`. `fit` and `evaluate` report the cross-entropy, as "loss", and the perplexity.

    Parameters
    ----------
    vocabulary : Vocabulary
        The tokens. It is saved with the model.
    dim : int
        The embedding size.
    n_hidden : int, optional
        The hidden size of the stack. The default is `dim`.
    n_layers : int
        The number of layers in the stack.
    recurrent : callable
        `LSTM`, `GRU`, `RNN`, `CausalTransformer`, or any function of `(n_in, n_hidden, n_layers, dropout=)` that
        returns a stateful layer.
    tied : bool
        Whether the softmax shares the embedding matrix. If `n_hidden` differs from `dim`, a projection precedes it.
    dropout : float
        The dropout rate after the embedding and after each recurrent layer.
    W : initializer or array of shape (vocabulary, dim)
        The embedding matrix, as in `Embedding`. The default is U(-0.1, 0.1).

    Examples
    --------
    >>> model = LanguageModel(Vocabulary("abc"), dim=8)
    >>> model[0].W.type.shape
    (4, 8)
    """

    usual_metrics = (perplexity,)

    def __init__(
        self,
        vocabulary: Vocabulary,
        dim: int = 256,
        n_hidden: int | None = None,
        n_layers: int = 1,
        recurrent: Callable[..., Layer] = LSTM,
        tied: bool = False,
        dropout: float = 0.0,
        W: Weight = Uniform(-0.1, 0.1),
    ) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise TypeError(f"vocabulary must be a Vocabulary, but got {vocabulary!r}.")
        self.vocabulary = vocabulary
        n_hidden = dim if n_hidden is None else n_hidden
        embedding = Embedding(len(vocabulary), dim, W=W)
        stack = recurrent(dim, n_hidden, n_layers, dropout=dropout)
        if getattr(stack, "bidirectional", False):
            raise ValueError("A language model cannot be bidirectional: it would read the token that it must predict.")
        if tied:
            projection = [Dense(n_hidden, dim, b=None)] if n_hidden != dim else []
            head = [*projection, Logistic(dim, len(vocabulary), W=embedding.W.T)]
        else:
            head = [Logistic(n_hidden, len(vocabulary))]
        super().__init__(embedding, Dropout(dropout), stack, Dropout(dropout), *head)

    def generate(self, prompts: str | Sequence[str] = "", length: int = 100, **settings: Any) -> str | list[str]:
        """Generate the continuation of one or more prompts.

        Parameters
        ----------
        prompts : str or sequence of str
            One prompt or a batch of prompts. An empty prompt starts a new document.
        length : int
            The maximum number of tokens to generate per prompt.
        **settings
            The sampling options of `generate_ids`.

        Returns
        -------
        str or list of str
            The continuation without its prompt, or a list of continuations if `prompts` is not a string.

        Examples
        --------
        >>> model = LanguageModel(Vocabulary("ab"), dim=8)
        >>> model.generate("a", 4, banned="a")
        'bbbb'
        """
        ids, mask = self.generate_ids([prompts] if isinstance(prompts, str) else prompts, length, **settings)
        texts = [self.vocabulary.decode(row[row_mask]) for row, row_mask in zip(ids, mask, strict=True)]
        return texts[0] if isinstance(prompts, str) else texts

    def generate_ids(
        self,
        prompts: Sequence[str | Sequence[str]],
        length: int = 100,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        banned: Iterable[str] = (),
        allow_unknown: bool = False,
        stop: Iterable[str] = (),
        constraint: Sequence[Iterable[str] | None] | NDArray | Constraint | None = None,
        seed: int | None = None,
        device: str | None = None,
    ) -> tuple[NDArray, NDArray]:
        """Generate the ids of `length` tokens after each prompt.

        Parameters
        ----------
        prompts : sequence
            Strings or token lists, of any lengths. An empty prompt starts a new document.
        length : int
            The number of tokens to generate per prompt.
        temperature : float
            The divisor of the logits. 0 selects greedy decoding.
        top_k : int, optional
            Restricts sampling to the `top_k` most probable tokens.
        top_p : float
            Restricts sampling, after `top_k`, to the smallest set of tokens with a total probability ≥ `top_p`.
        repetition_penalty : float
            For tokens in the prompt or already generated, divides positive logits and multiplies negative logits.
        banned : iterable of str
            Tokens that are never sampled.
        allow_unknown : bool
            Whether `UNK` may be sampled.
        stop : str or iterable of str
            One or more tokens that end a sequence. The stop token is included in the output.
        constraint : list, array or callable, optional
            The tokens allowed at each position. A list has a collection of tokens, or None, per position. A boolean
            array has shape (length, vocabulary) or (batch, length, vocabulary). A callable `constraint(position, ids)`
            maps symbolic ids of shape (batch, length) to a symbolic mask of shape (batch, vocabulary).
        seed : int, optional
            The random seed. By default it is drawn from nnlib's global generator.
        device : str, optional
            The device to run on, as in `nnlib.function`.

        Returns
        -------
        ids : integer array of shape (batch, length)
            The generated ids.
        mask : boolean array of shape (batch, length)
            False at the positions after a stop token.
        """
        length = check_int("length", length)
        temperature = check_non_negative("temperature", temperature)
        top_k = None if top_k is None else min(check_int("top_k", top_k), len(self.vocabulary))
        top_p = check_positive_fraction("top_p", top_p)
        penalty = check_positive("repetition_penalty", repetition_penalty)
        token_mask = ~self._make_token_mask(banned, strict=False)
        token_mask[0] &= bool(allow_unknown)
        if not token_mask.any():
            raise ValueError("Every token is banned.")
        prompt_ids, prompt_mask = self._left_pad_prompts(prompts)
        graph_constraint = constraint if callable(constraint) else None
        has_constraint_mask = constraint is not None and graph_constraint is None
        values = {
            "prompts": prompt_ids,
            "prompt_mask": prompt_mask,
            "positions": np.arange(length),
            "token_mask": token_mask,
            "is_stop": self._make_token_mask([stop] if isinstance(stop, str) else stop),
            "allowed": self._make_constraint_mask(constraint, len(prompts), length)
            if has_constraint_mask
            else np.zeros((0, 0, 0), bool),
            "temperature": temperature,
            "top_p": top_p,
            "penalty": penalty,
        }
        entropy = random.get_entropy(seed)
        config = SamplingConfig(top_k, top_p < 1, penalty != 1, temperature < 1e-30, has_constraint_mask)

        def compile_generator() -> "Function":
            return function(*build_generation_graph(self, config, graph_constraint), training=False, device=device)

        generator = (
            compile_generator()
            if graph_constraint
            else get_cached_function(self, ("generate", config, device), compile_generator)
        )
        ids, mask = generator(key=np.random.SeedSequence(entropy).generate_state(3, np.uint64), **values)
        return ids, mask

    def generate_guided(
        self,
        prompt: str | Sequence[str],
        length: int,
        allowed: Callable[[NDArray], ArrayLike],
        candidates: int = 16,
        *,
        bias: Callable[[NDArray], ArrayLike] | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        device: str | None = None,
    ) -> NDArray:
        """Generate ids under a constraint written in NumPy, by sequential Monte Carlo.

        The candidate sequences are extended in parallel. At each position they are resampled in proportion to the total
        probability of their allowed tokens. As `candidates` increases, the distribution of the result converges to the
        distribution of the model conditioned on the constraint.

        Parameters
        ----------
        prompt : str or sequence of str
            The text or tokens to continue.
        length : int
            The number of tokens to generate.
        allowed : callable
            Maps the generated ids, of shape (candidates, position), to a boolean mask for the next token, of shape
            (candidates, vocabulary) or (vocabulary,). `UNK` is never sampled.
        candidates : int
            The number of candidate sequences (particles).
        bias : callable, optional
            Maps the generated ids to values that are added to the logits, with the same shapes as `allowed`.
        temperature : float
            The divisor of the logits.
        seed : int, optional
            The random seed. By default it is drawn from nnlib's global generator.
        device : str, optional
            The device to run on, as in `nnlib.function`.

        Returns
        -------
        integer array of shape (length,)
            The ids of one candidate, without the prompt.

        Examples
        --------
        >>> model = LanguageModel(Vocabulary("ab"), dim=8)
        >>> ids = model.generate_guided("a", 5, lambda ids: np.arange(3) == 1 + ids.shape[1] % 2)
        >>> model.vocabulary.decode(ids)
        'ababa'
        """
        length = check_int("length", length)
        candidates = check_int("candidates", candidates)
        temperature = check_non_negative("temperature", temperature)
        step = get_cached_function(
            self, ("step", device), lambda: function(*build_step_graph(self), training=False, device=device)
        )
        rng = np.random.default_rng(random.get_entropy(seed))
        return sample_with_constraint(
            step, self.zero_state(candidates), self._encode_prompt(prompt), length, allowed, temperature, rng, bias
        )

    def _encode_prompt(self, prompt: str | Sequence[str]) -> NDArray:
        ids = self.vocabulary.encode(prompt, strict=True)
        return ids if len(ids) else self.vocabulary.encode(self.vocabulary.end)

    def _make_token_mask(self, tokens: Iterable[str], strict: bool = True) -> NDArray[np.bool_]:
        """Return a mask over the vocabulary that is True for `tokens`. If `tokens` is a string, tokenize it first."""
        if isinstance(tokens, str) and tokens in self.vocabulary:
            tokens = [tokens]
        tokens = tokens.split() if isinstance(tokens, str) and self.vocabulary.unit == "word" else tokens
        selected = [token for token in tokens if strict or not isinstance(token, str) or token in self.vocabulary]
        mask = np.zeros(len(self.vocabulary), bool)
        mask[self.vocabulary.encode(selected, strict=True)] = True
        return mask

    def _left_pad_prompts(self, prompts: Sequence[str | Sequence[str]]) -> tuple[NDArray, NDArray]:
        if isinstance(prompts, str) or not len(prompts):
            raise ValueError(f"Expected a list of one or more prompts, but got {prompts!r}.")
        rows = [self._encode_prompt(prompt) for prompt in prompts]
        # Padding to a power of two limits the number of input shapes that are compiled.
        padded_length = max(1 << (max(map(len, rows)) - 1).bit_length(), _MIN_PADDED_LENGTH)
        ids, mask = pad([row[::-1] for row in rows], padded_length)
        return ids[:, ::-1], mask[:, ::-1]

    def _make_constraint_mask(self, constraint: Any, batch_size: int, length: int) -> NDArray[np.bool_]:
        """Return `constraint` as a boolean array of shape (length, 1 or batch_size, vocabulary)."""
        vocabulary_size = len(self.vocabulary)
        if len(constraint) and all(
            isinstance(row, list | np.ndarray) and np.asarray(row).dtype == bool for row in constraint
        ):
            constraint = np.asarray(constraint)
        if not isinstance(constraint, np.ndarray):
            rows = [
                np.ones(vocabulary_size, bool) if tokens is None else self._make_token_mask(tokens, strict=False)
                for tokens in constraint
            ]
            constraint = np.array(rows, bool).reshape(-1, vocabulary_size)
        valid_shapes = [(length, vocabulary_size), (batch_size, length, vocabulary_size)]
        if constraint.dtype != bool or constraint.shape not in valid_shapes:
            raise ValueError(
                f"constraint must be a boolean mask of shape {valid_shapes[0]} or {valid_shapes[1]}, "
                f"but got {constraint.dtype} of shape {constraint.shape}."
            )
        return constraint.reshape(-1, length, vocabulary_size).swapaxes(0, 1)
