#!/usr/bin/env bash
# Installs the project as users do, from a wheel and from a git URL, each into an empty environment outside
# the checkout. Each runs the README's first example without PyTorch, and then with it.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..") python=${PYTHON:-python3}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

awk '/^```python/ { inside = 1; next } inside && /^```/ { exit } inside' "$root/README.md" > example.py
grep -q assert example.py
# PyTorch is large, so it is installed once, and put on the path of each environment.
"$python" -m venv with-torch
with-torch/bin/pip install --quiet --no-compile "$(grep '^torch==' "$root/requirements-dev.txt")"
with-torch/bin/pip wheel --quiet --no-deps --wheel-dir dist "$root"

packages() { "$1/bin/python" -c 'import site; print(site.getsitepackages()[0])'; }

run_example() {
  TILEWRIGHT_CACHE_DIR=$(mktemp -d -p .) env/bin/python -c "
import runpy, sys
kernel = runpy.run_path('example.py')
assert kernel['tw'].__file__.startswith(sys.prefix) and ('torch' in sys.modules) == $1
if $1:
    import torch
    assert kernel['rmsnorm'](torch.full((2, 8), 3.0), torch.ones(8)).allclose(torch.ones(2, 8))"
}

for source in dist/*.whl "git+file://$root"; do
  "$python" -m venv --clear env
  env/bin/pip install --quiet --no-compile "$source"
  run_example False
  env/bin/tilewright doctor > /dev/null
  packages with-torch > "$(packages env)/torch.pth"
  run_example True
  echo "$source: the example runs without PyTorch and with it"
done
