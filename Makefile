# Each target sets up .venv first. `make test VENV=/some/venv` uses that environment as it is.
PYTHON ?= python3
OWN_VENV := .venv
VENV ?= $(OWN_VENV)
BIN := $(abspath $(VENV))/bin
READY := $(if $(filter $(OWN_VENV),$(VENV)),$(OWN_VENV)/.installed)

.PHONY: test demo lint

# Each worker keeps two threads, so that kernels still run in parallel. An idle one must sleep:
# by default it spins, on a core that another worker needs.
test: $(READY)
	"$(BIN)/lit" -sv lit_tests
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
	"$(BIN)/pytest" -q --numprocesses auto --maxprocesses 8 --dist worksteal

demo: $(READY)
	"$(BIN)/python" -P -m remelt.frontend.demo

# The root is the package, so mypy must see it under the name `remelt`.
lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	ln -s "$(CURDIR)" "$$scratch/remelt" && cd "$$scratch" && \
	"$(BIN)/mypy" --config-file remelt/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p remelt

$(OWN_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OWN_VENV)
	echo 'torch==2.13.0' > $(OWN_VENV)/constraints.txt
	$(OWN_VENV)/bin/python -m pip install -c $(OWN_VENV)/constraints.txt -e '.[test,cuda]'
	touch $@
