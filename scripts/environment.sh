# Sourced by the scripts beside it. Activates .venv, which it first creates or brings up to date.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
if ! cat requirements*.txt setup.py | cmp -s - .venv/installed; then
  echo "Installing the requirements into .venv; this takes a few minutes, once." >&2
  python -m pip install --quiet --requirement requirements.txt
  python -m pip install --quiet --no-deps --requirement requirements-no-deps.txt
  python -m pip install --quiet --no-deps --editable .
  cat requirements*.txt setup.py >.venv/installed
fi
