PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt
# Two test processes already fill two cores, and OpenMP threads that wait for a core are very slow.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
# A part of each layer, with no server, scheduler or browser.
FAST_TESTS := $(addprefix tests/,test_spec.py test_flat.py clickhouse/test_sql.py clickhouse/test_connection.py \
	features/test_long_tails.py algorithms/kmeans/test_given_starts.py pipeline/test_cases.py registry/test_store.py \
	model predictions/test_cluster_sql.py report/test_statement.py operators/test_task_group.py)

# Every Airflow task is a new process, which would otherwise compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo airflow test test-fast test-slow test-airflow test-versions lint docs dist bench bench-quick constraints

demo: $(VENV)/installed-demo
	@$(BIN)/airflow-kmeans demo

airflow: $(VENV)/installed-demo
	@$(BIN)/airflow-kmeans airflow

test-versions: $(BIN)/uv
	UV=$(BIN)/uv .ci/test-versions

test-airflow: $(VENV)/installed-dev
	VENV=$(VENV) .ci/test-airflow

test: $(VENV)/installed-dev
	$(PYTEST) -m "not slow" $(ARGS)

test-fast: $(VENV)/installed-dev
	$(PYTEST) -m "not slow" $(FAST_TESTS) $(ARGS)

# One Airflow at a time: beside other tests on two cores, its processes time out on SQLite.
test-slow: $(VENV)/installed-dev
	$(PYTEST) -m "slow and not scheduler" $(ARGS)
	$(PYTEST) -m scheduler --numprocesses 0 $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-dev
	$(BIN)/mkdocs build --strict

# The wheel is built from the source archive, which proves that the archive is complete.
dist: $(BIN)/uv
	rm -rf dist
	$(BIN)/uv build --quiet --no-create-gitignore
	$(BIN)/uv tool run --quiet twine check --strict dist/*

# Where these two variables are set, they hold NumPy, and so the peers, to slow kernels.
bench: $(VENV)/installed-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(ARGS)

bench-quick:
	$(MAKE) bench ARGS="--quick $(ARGS)"

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.11 --no-header --no-annotate --upgrade \
		pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/installed-%: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[$*]'
	@touch $@
