#!/bin/sh
# Usage: find_python.sh VERSION...
# Print the path of an interpreter for the first VERSION (such as 3.13) that is on PATH or installed by pyenv.
for version in "$@"; do
    # A pyenv shim is on PATH for every installed version, but fails unless that version is selected.
    for candidate in "python$version" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
        "$candidate" -c "import sys; print(sys.executable)" 2>/dev/null && exit
    done
done
echo "No interpreter for Python $(echo "$*" | sed 's/ / or /g') is on PATH or installed by pyenv." \
    "Install one, or pass its path to make as PYTHON (GENSIM_PYTHON for gensim's environment)." >&2
exit 1
