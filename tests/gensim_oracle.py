"""A gensim test oracle. gensim has no build for Python 3.14, so this script runs under NNLIB_GENSIM_PYTHON.

Each line of standard input is a JSON request, `[function_name, arguments, options]`. The result is one line of JSON.
"""

import json
import sys

import numpy as np
from gensim.models import KeyedVectors
from gensim.test.utils import datapath


def call_method(tokens, vectors, method_name, *arguments, **options):
    """Call `method_name` on a `KeyedVectors` built from `tokens` and `vectors`.

    The `vector` option is converted to an array.
    """
    keyed_vectors = KeyedVectors(len(vectors[0]))
    keyed_vectors.add_vectors(tokens, np.float32(vectors))
    if "vector" in options:
        options["vector"] = np.float32(options["vector"])
    return getattr(keyed_vectors, method_name)(*arguments, **options)


def load_vectors(path, **options):
    keyed_vectors = KeyedVectors.load_word2vec_format(path, **options)
    return keyed_vectors.index_to_key, keyed_vectors.vectors


FUNCTIONS = {"call_method": call_method, "load_vectors": load_vectors, "get_data_path": datapath}

if __name__ == "__main__":
    for request in sys.stdin:
        function_name, arguments, options = json.loads(request)
        result = FUNCTIONS[function_name](*arguments, **options)
        print(json.dumps(result, default=lambda array: array.tolist()), flush=True)
