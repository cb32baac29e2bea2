"""The cases of gpu.py. PyTorch replays each step as a CUDA graph, with its data on the device and TF32 matmuls."""

import time
from functools import partial

import cnn_and_transformer
import feedforward
import harness
import language_models
import word_vectors
from harness import BenchmarkCase
from language_models import LanguageModelConfig

LANGUAGE_MODEL_CONFIGS = {
    "LSTM small": language_models.SMALL_LSTM._replace(batch_count=200),
    "LSTM poem": language_models.POEM_LSTM._replace(batch_count=100),
    "LSTM word": language_models.WORD_LSTM._replace(batch_count=100),
    "LSTM large": language_models.LARGE_LSTM._replace(batch_count=30),
    "LSTM char": LanguageModelConfig(50, 200, 2, 384, 70, batch_count=40),
    "GRU poem": language_models.POEM_LSTM._replace(batch_count=100, architecture="GRU"),
    "Transformer, 256 tokens": LanguageModelConfig(64, 256, 6, 384, 70, batch_count=20, architecture="Transformer"),
    "Transformer, 2,048 tokens": LanguageModelConfig(
        8, 2048, 4, 512, 10_000, batch_count=12, architecture="Transformer"
    ),
}
CNN_CONFIG = cnn_and_transformer.CNNConfig(batch_count=400)
FIT_EPOCH_COUNT = 10
TOKEN_COUNT = 1000
ROUND_COUNT = 3


def configure_torch(device):
    torch = harness.configure_torch(1)
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    torch.set_default_device(device)
    return torch


def capture_step(torch, step, example_batch):
    """Capture `step` in a CUDA graph, and return a function that replays the graph.

    If the default device is the CPU, which is used only to test this script, return `step` unchanged.
    """
    if torch.get_default_device().type == "cpu":
        return step
    inputs = [tensor.clone() for tensor in example_batch]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = step(*inputs)

    def replay_step(*batch):
        for target, tensor in zip(inputs, batch, strict=True):
            target.copy_(tensor)
        graph.replay()
        return result

    replay_step.step = step  # the closure of `step` keeps the CUDA graph's input tensors alive
    return replay_step


def make_torch_epoch(torch, step, batches):
    run_step = capture_step(torch, step, batches[0])
    return lambda: [run_step(*batch) for batch in batches][-1].cpu()


def make_torch_classifier_epoch(torch, forward, optimizer, data, batch_size):
    X = torch.tensor(data[0])
    Y = torch.tensor(data[1]).long()

    def run_step(indices):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(X[indices]), Y[indices])
        loss.backward()
        optimizer.step()
        return loss.detach()

    return make_torch_epoch(torch, run_step, [(indices,) for indices in torch.randperm(len(X)).split(batch_size)])


def set_up_torch_dense(config, device):
    torch = configure_torch(device)
    model = feedforward.build_torch_model(config, 1)
    if config.optimizer == "adadelta":
        optimizer = torch.optim.Adadelta(model.parameters(), rho=0.95, capturable=device == "cuda")
    else:
        optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=device == "cuda")
    return make_torch_classifier_epoch(torch, model, optimizer, config.load_data(), config.batch_size)


def set_up_torch_cnn(device):
    torch = configure_torch(device)
    model, forward = CNN_CONFIG.build_torch_model(torch)
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=device == "cuda")
    data = cnn_and_transformer.generate_training_data(CNN_CONFIG)
    return make_torch_classifier_epoch(torch, forward, optimizer, data, CNN_CONFIG.batch_size)


def set_up_torch_language_model(config, device):
    torch = configure_torch(device)
    step, batches = language_models.build_torch_step(torch, config, capturable=device == "cuda")
    return make_torch_epoch(torch, partial(step, mask=None), [(x, y) for x, y, _ in batches])


def set_up_torch_sampling(config, device):
    torch = configure_torch(device)
    embedding = torch.nn.Embedding(config.vocabulary_size, config.hidden_size)
    head = torch.nn.Linear(config.hidden_size, config.vocabulary_size)
    cells = [torch.nn.LSTMCell(config.hidden_size, config.hidden_size) for _ in range(config.layer_count)]
    token = torch.ones(1, dtype=torch.long)
    states = torch.zeros(config.layer_count, 2, 1, config.hidden_size)

    @torch.no_grad()
    def sample_token():
        output = embedding(token)
        for cell, (h, c) in zip(cells, states, strict=True):
            output, next_c = cell(output, (h, c))
            h.copy_(output)
            c.copy_(next_c)
        logits = head(output)
        return token.copy_((logits - torch.empty_like(logits).exponential_().log()).argmax(1))

    return make_torch_epoch(torch, sample_token, [()] * TOKEN_COUNT)


def set_up_nnlib_cnn_fit():
    import nnlib

    model = CNN_CONFIG.build_nnlib_model()
    data = cnn_and_transformer.generate_training_data(CNN_CONFIG)

    def run_fit():
        start_time = time.perf_counter()
        nnlib.fit(
            model, *data, optimizer=nnlib.optimizers.adam, batch_size=CNN_CONFIG.batch_size, epochs=5, progress=False
        )
        return (time.perf_counter() - start_time) / 5

    return run_fit


def get_step_cases(device):
    def make_case(name, nnlib_variants, torch_factory, step_count):
        variants = nnlib_variants | {"PyTorch": partial(torch_factory, device)}
        return BenchmarkCase(name, variants, ROUND_COUNT, step_count, worker_group="steps")

    for precision in (None, "bfloat16"):
        for name, config in LANGUAGE_MODEL_CONFIGS.items():
            config = config._replace(precision=precision)
            nnlib_variants = {"nnlib": partial(language_models.set_up_nnlib_epoch, config)}
            torch_factory = partial(set_up_torch_language_model, config)
            yield make_case(f"{name}, {precision or 'TF32'}: step", nnlib_variants, torch_factory, config.batch_count)
    for name, config in {"Softmax": feedforward.SOFTMAX, "MLP": feedforward.MLP}.items():
        # Round `row_count` down to a multiple of `batch_size`, because a CUDA graph has a fixed batch size.
        config = config._replace(row_count=config.row_count - config.row_count % config.batch_size)
        nnlib_variants = {
            "nnlib `.epoch`": partial(feedforward.set_up_nnlib_epoch, config),
            "nnlib `fit`": partial(feedforward.set_up_nnlib_fit, config, FIT_EPOCH_COUNT),
        }
        yield make_case(
            f"{name}: step", nnlib_variants, partial(set_up_torch_dense, config), config.row_count // config.batch_size
        )
    nnlib_variants = {
        "nnlib `.epoch`": partial(cnn_and_transformer.set_up_nnlib_epoch, CNN_CONFIG),
        "nnlib `fit`": set_up_nnlib_cnn_fit,
    }
    yield make_case("CNN: step", nnlib_variants, set_up_torch_cnn, CNN_CONFIG.batch_count)
    nnlib_variants = {"nnlib": partial(language_models.set_up_nnlib_sampling, language_models.POEM_LSTM, TOKEN_COUNT)}
    yield make_case(
        "Sampling, poem: token", nnlib_variants, partial(set_up_torch_sampling, language_models.POEM_LSTM), TOKEN_COUNT
    )


def get_word_vector_cases(device):
    return (
        [word_vectors.make_training_case("English", ("enwiki",), device=device)]
        if word_vectors.DATA_DIRECTORY.is_dir()
        else []
    )
