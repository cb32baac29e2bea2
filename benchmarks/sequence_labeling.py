"""The CTC loss, the CRF and their decoders, in nnlib and PyTorch.

A training step adds a trainable offset to the scores, as in components.py, and the sequences have different lengths.
PyTorch has no CRF and no CTC decoder, so its variants are batched tensor code. Its CRF cost uses matrix products of
probabilities, as nnlib's does, but has no check for underflow.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from components import InputConfig, build_sgd_graph, make_nnlib_epoch, make_torch_epoch
from harness import BenchmarkCase, configure_torch, make_torch_variants

BEAM_WIDTH = 16
STEPS_PER_LABEL = 5
HASH_MULTIPLIER = 1_000_003

#: `batch_shape` is (batch, time, classes).
CTC_INPUTS = InputConfig((8, 50, 12), 50), InputConfig((32, 400, 30), 4), InputConfig((16, 150, 3000), 2)
CRF_INPUTS = InputConfig((8, 24, 5), 50), InputConfig((32, 100, 17), 10), InputConfig((64, 100, 70), 4)


class TorchCRF(NamedTuple):
    transitions: object
    start: object
    end: object

    def compute_cost(self, torch, emissions, tags, mask):
        emissions = emissions.transpose(0, 1).contiguous()
        tags = tags.T
        mask = mask.T
        step_scores = emissions.gather(2, tags[:, :, None])[:, :, 0]
        last_tags = tags.gather(0, mask.sum(0, keepdim=True) - 1)[0]
        scores = (step_scores * mask).sum(0) + (self.transitions[tags[:-1], tags[1:]] * mask[1:]).sum(0)
        scores = scores + self.start[tags[0]] + self.end[last_tags]
        factors = self.transitions.exp()
        first_emissions, *other_emissions = emissions.unbind()
        state = first_emissions + self.start
        for step_emissions, is_data in zip(other_emissions, mask[1:, :, None], strict=True):
            shift = state.detach().amax(1, keepdim=True)
            state = torch.where(is_data, ((state - shift).exp() @ factors).log() + shift + step_emissions, state)
        return ((state + self.end).logsumexp(1) - scores).mean()

    def decode_tags(self, torch, emissions, mask):
        """Return the Viterbi path. Storing maxima is faster than `max` with back pointers."""
        emissions = emissions.transpose(0, 1)
        mask = mask.T
        states = [emissions[0] + self.start]
        for step_emissions, is_data in zip(emissions[1:], mask[1:, :, None], strict=True):
            incoming = (states[-1][:, :, None] + self.transitions).amax(1)
            states.append(torch.where(is_data, incoming + step_emissions, states[-1]))
        path = [(states.pop() + self.end).argmax(1)]
        transposed = self.transitions.T.contiguous()
        for state, is_data in zip(reversed(states), mask[1:].flip(0), strict=True):
            path.append(torch.where(is_data, (state + transposed.index_select(0, path[-1])).argmax(1), path[-1]))
        return (torch.stack(path[::-1]) * mask).T


def generate_mask(config):
    """Return a mask of sequences whose lengths are between 3/4 of the padded length and the padded length."""
    step_count = config.batch_shape[1]
    lengths = np.random.default_rng(1).integers(step_count * 3 // 4, step_count + 1, config.row_count)
    return np.arange(step_count) < lengths[:, None]


def generate_ctc_arrays(config):
    mask = generate_mask(config)
    label_mask = mask[:, ::STEPS_PER_LABEL].copy()
    labels = np.random.default_rng(2).integers(1, config.feature_count, label_mask.shape)
    return [config.generate_inputs(), labels, mask, label_mask]


def generate_crf_arrays(config):
    return [config.generate_inputs(), config.generate_ids(config.feature_count), generate_mask(config)]


def generate_crf_weights(config):
    rng = np.random.default_rng(3)
    tag_count = config.feature_count
    shapes = {"transitions": (tag_count, tag_count), "start": tag_count, "end": tag_count}
    return {name: rng.standard_normal(shape, "float32") for name, shape in shapes.items()}


def generate_decoder_arrays(config):
    """Return one batch of scores and its mask."""
    config = config._replace(step_count=1)
    return [3 * config.generate_inputs(), generate_mask(config)]


def compute_torch_ctc_loss(torch, logits, labels, mask, label_mask):
    log_probabilities = logits.log_softmax(2).transpose(0, 1)
    total = torch.nn.functional.ctc_loss(log_probabilities, labels, mask.sum(1), label_mask.sum(1), reduction="sum")
    return total / len(logits)


def decode_torch_greedy(torch, logits, mask):
    classes = logits.argmax(2) * mask
    is_label = classes != 0
    is_label[:, 1:] &= classes[:, 1:] != classes[:, :-1]
    return [labels.tolist() for labels in classes[is_label].split(is_label.sum(1).tolist())]


def decode_torch_beam(torch, logits, mask):
    """Run prefix beam search on all sequences at once, with a hash as the identity of each prefix.

    Only the `BEAM_WIDTH + 1` best labels of a time step can extend a prefix into the beam.
    """
    batch_size, _, class_count = logits.shape
    scores = logits.masked_fill(~mask[:, :, None], -torch.inf)
    scores[:, :, 0].masked_fill_(~mask, 0)
    label_count = min(BEAM_WIDTH + 1, class_count - 1)
    top_scores, top_labels = scores[:, :, 1:].topk(label_count)
    ends_in_label = torch.full((batch_size, BEAM_WIDTH), -torch.inf)
    ends_in_blank = ends_in_label.clone()
    ends_in_blank[:, 0] = 0
    last_labels = torch.zeros((batch_size, BEAM_WIDTH), dtype=torch.int64)
    hashes = last_labels.clone()
    history = []
    steps = zip(scores.unbind(1), top_scores.unbind(1), (top_labels + 1).unbind(1), strict=True)
    for step_scores, label_scores, labels in steps:
        totals = ends_in_blank.logaddexp(ends_in_label)
        is_live = totals > -torch.inf
        is_parent = hashes[:, :, None] * HASH_MULTIPLIER + last_labels[:, None] == hashes[:, None]
        is_parent &= (is_live & (last_labels > 0))[:, None]
        is_repeat = last_labels[:, :, None] == last_labels[:, None]
        from_parent = torch.where(is_repeat, ends_in_blank[:, :, None], totals[:, :, None])
        from_parent = from_parent.masked_fill(~is_parent, -torch.inf).amax(1)
        retained_label = ends_in_label.logaddexp(from_parent) + step_scores.gather(1, last_labels)
        retained_blank = totals + step_scores[:, :1]
        is_last_label = last_labels[:, :, None] == labels[:, None]
        extensions = torch.where(is_last_label, ends_in_blank[:, :, None], totals[:, :, None]) + label_scores[:, None]
        extensions = extensions.masked_fill(is_parent.float() @ is_last_label.float() > 0, -torch.inf)
        candidates = torch.cat([retained_blank.logaddexp(retained_label), extensions.flatten(1)], 1)
        best_scores, indices = candidates.topk(BEAM_WIDTH)
        is_retained = indices < BEAM_WIDTH
        offsets = indices - BEAM_WIDTH
        sources = torch.where(is_retained, indices, offsets // label_count)
        new_labels = labels.gather(1, offsets % label_count) * ~is_retained
        ends_in_blank = torch.where(is_retained, retained_blank.gather(1, sources), -torch.inf)
        ends_in_label = torch.where(is_retained, retained_label.gather(1, sources), best_scores)
        last_labels = torch.where(is_retained, last_labels.gather(1, sources), new_labels)
        hashes = hashes.gather(1, sources)
        hashes = torch.where(is_retained, hashes, hashes * HASH_MULTIPLIER + new_labels)
        history.append((sources, new_labels))
    indices = torch.zeros((batch_size, 1), dtype=torch.int64)
    columns = []
    for sources, new_labels in reversed(history):
        columns.append(new_labels.gather(1, indices))
        indices = sources.gather(1, indices)
    return [row[row > 0].tolist() for row in torch.cat(columns[::-1], 1)]


def make_nnlib_training(config, arrays, params, compute_cost):
    import nnlib

    offset = nnlib.shared(np.zeros(config.feature_count, "float32"))
    return make_nnlib_epoch(
        config, arrays, lambda x, *others: build_sgd_graph([offset, *params], compute_cost(x + offset, *others))
    )


def make_torch_training(torch, config, arrays, params, compute_cost):
    offset = torch.zeros(config.feature_count, requires_grad=True)
    return make_torch_epoch(
        torch, config, arrays, [offset, *params], lambda x, *others: compute_cost(torch, x + offset, *others)
    )


def build_nnlib_crf(config):
    import nnlib

    return nnlib.layers.CRF(config.feature_count, **generate_crf_weights(config))


def build_torch_crf(torch, config):
    return TorchCRF(**{name: torch.tensor(x, requires_grad=True) for name, x in generate_crf_weights(config).items()})


def set_up_nnlib_ctc(config):
    import nnlib

    return make_nnlib_training(config, generate_ctc_arrays(config), [], nnlib.costs.ctc_loss)


def set_up_torch_ctc(config, thread_count):
    torch = configure_torch(thread_count)
    return make_torch_training(torch, config, generate_ctc_arrays(config), [], compute_torch_ctc_loss)


def set_up_nnlib_crf(config):
    layer = build_nnlib_crf(config)
    return make_nnlib_training(config, generate_crf_arrays(config), layer.params, layer.cost)


def set_up_torch_crf(config, thread_count):
    torch = configure_torch(thread_count)
    crf = build_torch_crf(torch, config)
    return make_torch_training(torch, config, generate_crf_arrays(config), crf, crf.compute_cost)


def make_torch_decoding(torch, config, decode):
    tensors = map(torch.from_numpy, generate_decoder_arrays(config))
    return partial(torch.inference_mode()(decode), torch, *tensors)


def set_up_nnlib_viterbi(config):
    import nnlib

    emissions, mask = generate_decoder_arrays(config)
    return partial(nnlib.predict, build_nnlib_crf(config), emissions, mask=mask)


def set_up_torch_viterbi(config, thread_count):
    torch = configure_torch(thread_count)
    return make_torch_decoding(torch, config, build_torch_crf(torch, config).decode_tags)


def set_up_nnlib_greedy(config):
    import nnlib

    return partial(nnlib.decoding.decode_ctc_greedy, *generate_decoder_arrays(config))


def set_up_torch_greedy(config, thread_count):
    return make_torch_decoding(configure_torch(thread_count), config, decode_torch_greedy)


def set_up_nnlib_beam(config):
    import nnlib

    return partial(nnlib.decoding.decode_ctc_beam, *generate_decoder_arrays(config), beam_width=BEAM_WIDTH)


def set_up_torch_beam(config, thread_count):
    return make_torch_decoding(configure_torch(thread_count), config, decode_torch_beam)


def make_cases(name, configs, nnlib_factory, torch_factory, is_training=False):
    for config in configs:
        variants = {"nnlib": partial(nnlib_factory, config), **make_torch_variants(torch_factory, config)}
        case_name = (
            f"Labeling: {name}, {' x '.join(map(str, config.batch_shape))}: {'step' if is_training else 'batch'}"
        )
        yield BenchmarkCase(case_name, variants, 5, config.step_count if is_training else 1, worker_group="labeling")


CASES = [
    *make_cases("CTC loss", CTC_INPUTS, set_up_nnlib_ctc, set_up_torch_ctc, is_training=True),
    *make_cases("CTC greedy decoding", CTC_INPUTS, set_up_nnlib_greedy, set_up_torch_greedy),
    *make_cases("CTC beam decoding", CTC_INPUTS, set_up_nnlib_beam, set_up_torch_beam),
    *make_cases("CRF cost", CRF_INPUTS, set_up_nnlib_crf, set_up_torch_crf, is_training=True),
    *make_cases("CRF Viterbi decoding", CRF_INPUTS, set_up_nnlib_viterbi, set_up_torch_viterbi),
]
