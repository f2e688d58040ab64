# Sourced by the scripts beside it. Activates .venv, which it first creates or brings up to date.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
# Most installed modules are never imported, so Python compiles and caches the others at their first use.
unset PYTHONDONTWRITEBYTECODE
if ! cat requirements*.txt setup.py | cmp -s - .venv/installed; then
  echo "Installing the requirements into .venv; this takes a few minutes, once." >&2
  python -m pip install --quiet --no-compile --requirement requirements.txt
  python -m pip install --quiet --no-compile --no-deps --requirement requirements-no-deps.txt
  # flash-attn's Python layer without its compiled extension, for one test module; it stays off the path.
  FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE FLASH_ATTENTION_FORCE_BUILD=TRUE python -m pip install --quiet --no-deps \
    --no-build-isolation --no-cache-dir --upgrade --target .venv/flash-attn --requirement requirements-flash-attn.txt
  python -m pip install --quiet --no-deps --editable .
  cat requirements*.txt setup.py >.venv/installed
fi
