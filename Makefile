# Each target sets up .venv first. `make test VENV=/some/venv` uses that environment as it is.
PYTHON ?= python3
OWN_VENV := .venv
VENV ?= $(OWN_VENV)
BIN := $(abspath $(VENV))/bin
READY := $(if $(filter $(OWN_VENV),$(VENV)),$(OWN_VENV)/.installed)
EXAMPLES ?= custom_pass.py finetune.py 'finetune.py --trainer' generate.py export_embedder.py

.PHONY: test demo lint docs examples op-db random random-collectives large fuzz

# Each worker keeps two threads, so that kernels still run in parallel. An idle one must sleep:
# by default it spins, on a core that another worker needs.
test: $(READY)
	"$(BIN)/lit" -sv lit_tests
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
	"$(BIN)/pytest" -q --numprocesses auto --maxprocesses 8 --dist worksteal

demo: $(READY)
	"$(BIN)/remelt" demo

# The pages that are generated from the definitions.
docs: $(READY)
	"$(BIN)/python" docs/generate.py

# Downloads 450 MB of weights from Hugging Face.
examples: $(READY)
	for example in $(EXAMPLES); do echo "== $$example"; "$(BIN)/python" examples/$$example || exit; done

# The long sweeps, of which `make test` runs only a slice.
op-db: $(READY)
	"$(BIN)/python" benchmarks/op_db.py

random: $(READY)
	"$(BIN)/python" test/random_programs.py 0 1000 cpu
	"$(BIN)/python" test/random_programs.py 0 1000 emulate:sm_90
	"$(BIN)/python" test/random_effects.py 0 1000

random-collectives: $(READY)
	"$(BIN)/python" test/random_collectives.py 0 200

large: $(READY)
	"$(BIN)/python" test/large_tensors.py

fuzz: $(READY)
	REMELT_FUZZ_RUNS=20000 "$(BIN)/pytest" -q test/test_fuzz.py

# The root is the package, so mypy must see it under the name `remelt`.
lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	scratch=$$(mktemp -d) && trap 'rm -r "$$scratch"' EXIT && \
	ln -s "$(CURDIR)" "$$scratch/remelt" && cd "$$scratch" && \
	"$(BIN)/mypy" --config-file remelt/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p remelt

# pip would compile on one core. A few files in torch are for a later Python, and do not compile.
$(OWN_VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OWN_VENV)
	echo 'torch==2.13.0' > $(OWN_VENV)/constraints.txt
	"$(BIN)/python" -m pip install --no-compile -c $(OWN_VENV)/constraints.txt -e '.[test,cuda,examples]'
	"$(BIN)/python" -m compileall -qq -j0 $(OWN_VENV)/lib || true
	touch $@
