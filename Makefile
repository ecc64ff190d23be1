PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
# The tests start hundreds of processes, each of which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup setup-tests demo lint test test-with-ray test-without-ray test-fast

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

demo: setup
	$(BIN)/mobility demo

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The tests' S3 server. Without micromamba or a `weed` on PATH, the tests that need it are skipped.
$(VENV)/seaweedfs: | setup
	if command -v micromamba >/dev/null; then micromamba create -q -y -p $(abspath $@) -c conda-forge seaweedfs=4.18; fi

# All that `make test` downloads.
setup-tests: setup $(VENV)/seaweedfs

# Ray's tests take longest and often wait for processes, so the other checks run beside them.
test: setup-tests
	$(MAKE) --jobs 2 --keep-going --output-sync test-with-ray lint test-without-ray

test-with-ray: setup-tests
	$(BIN)/pytest -m ray

test-without-ray: setup-tests
	nice -n 19 $(BIN)/pytest -m 'not ray'

test-fast: setup
	$(BIN)/pytest -m 'not ray and not browser and not s3'
