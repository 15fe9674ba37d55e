PYTHON ?= python3
DEV := .venv/bin
DEMO := .venv-demo/bin
FUZZ := PYTHONPATH=tests $(DEV)/python -m fuzzing --seed $(or $(SEED),0)

.PHONY: demo test fuzz sanitize lint bench clean

# Its own environment, which is small because it has no PyTorch.
demo: .venv-demo/ready
	$(DEMO)/python examples/quickstart.py

test: .venv/ready
	$(DEV)/python -m pytest -q -n auto --maxprocesses 8

fuzz: .venv/ready
	$(FUZZ) --count $(or $(COUNT),5000) --spaces $(or $(COUNT),5000) $(OPTIONS)

sanitize: .venv/ready
	$(FUZZ) --count $(or $(COUNT),500) --ways sanitized $(OPTIONS)

lint: .venv/ready
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports

bench: .venv/ready
	$(DEV)/tilewright bench

clean:
	rm -rf .venv .venv-demo

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(DEV)/pip install --quiet -r requirements-dev.txt -e .
	touch $@

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	$(DEMO)/pip install --quiet -e .
	touch $@
