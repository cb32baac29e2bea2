VENV ?= .venv
GENSIM_VENV ?= .venv-gensim
BIN = $(VENV)/bin

# The interpreters that create the two environments. gensim has no build for Python 3.14 or newer.
PYTHON ?= $$(sh tools/find_python.sh 3.14 3.15)
GENSIM_PYTHON ?= $$(sh tools/find_python.sh 3.13)

# Tests and benchmarks run gensim under this interpreter, if its environment exists.
export NNLIB_GENSIM_PYTHON ?= $(shell test -f $(GENSIM_VENV)/.installed && echo "$(abspath $(GENSIM_VENV))/bin/python")

# $(call create_environment,directory,interpreter)
create_environment = test -x $(1)/bin/pip || { interpreter="$(2)" && "$$interpreter" -m venv $(1); }

# $(call install,directory) is the install command: uv if it is on PATH, because it is several times faster, else pip.
# pip has `--group` from version 25.1.
ifneq ($(shell command -v uv),)
install = uv pip install --quiet --python $(1)
else
install = $(1)/bin/python -m pip install --quiet "pip>=25.1" && $(1)/bin/python -m pip install --quiet --no-compile
endif

.PHONY: demo test lint bench gpu-check gensim docs

demo: $(VENV)/.examples
	$(BIN)/python examples/mnist_softmax.py --sample
	$(BIN)/nnlib-poet 蝶恋花

test: $(VENV)/.dev
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every warning is an error. The build starts from an empty directory, because Sphinx does not recheck unchanged pages.
docs: $(VENV)/.dev
	rm -rf build/docs
	$(BIN)/python -m sphinx --quiet --fail-on-warning --conf-dir docs . build/docs

bench: $(VENV)/.bench gensim
	$(BIN)/python benchmarks/run.py $(ARGS)

# This needs a PyTorch with CUDA, which is the build that PyPI has for Linux.
gpu-check: $(VENV)/.dev $(VENV)/.bench $(VENV)/.cuda gensim
	$(BIN)/python benchmarks/gpu.py $(ARGS)

gensim: $(GENSIM_VENV)/.installed

$(GENSIM_VENV)/.installed: pyproject.toml
	$(call create_environment,$(GENSIM_VENV),$(GENSIM_PYTHON))
	$(call install,$(GENSIM_VENV)) --group gensim
	touch $@

# One marker file for each extra that is installed.
$(VENV)/.%: pyproject.toml
	$(call create_environment,$(VENV),$(PYTHON))
	$(call install,$(VENV)) --editable ".[$*]"
	touch $@
