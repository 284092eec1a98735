# Each target sets up .venv first. `make test VENV=/some/venv` uses that environment as it is.
PYTHON ?= python3
OWN_VENV := .venv
VENV ?= $(OWN_VENV)
BIN := $(abspath $(VENV))/bin
READY := $(if $(filter $(OWN_VENV),$(VENV)),$(OWN_VENV)/.installed)
SOURCE := tools frontend pipelines codegen transforms dialects runtime
SWEEP := cd test && "$(BIN)/python" -m sweeps
EXAMPLES ?= custom_pass.py finetune.py 'finetune.py --trainer' finetune_resnet.py \
	generate.py export_embedder.py export_decoder.py

.PHONY: test test-all demo lint docs examples op-db random random-products random-attention \
	random-convolutions random-memory random-collectives arm same-code every-torch large fuzz

# Each worker keeps two threads, so that kernels still run in parallel. An idle one must sleep:
# by default it spins, on a core that another worker needs.
# Many tests start a process, which would compile our source anew where Python writes no bytecode.
test: CASES := --quick
test test-all: $(READY)
	"$(BIN)/python" -m compileall -qq $(SOURCE)
	"$(BIN)/lit" -sv lit_tests
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive \
	"$(BIN)/pytest" -q $(CASES) --numprocesses auto --maxprocesses 8 --dist worksteal

demo: $(READY)
	"$(BIN)/remelt" demo

# The pages that are generated from the definitions.
docs: $(READY)
	"$(BIN)/python" docs/generate.py

# Downloads 820 MB of weights from Hugging Face.
examples: $(READY)
	for example in $(EXAMPLES); do echo "== $$example"; "$(BIN)/python" examples/$$example || exit; done

# The long sweeps, of which `make test` runs only a slice.
op-db: $(READY)
	"$(BIN)/python" benchmarks/op_db.py

random: $(READY)
	$(SWEEP).random_programs 0 1000 cpu
	$(SWEEP).random_programs 0 1000 emulate:sm_90
	$(SWEEP).random_effects 0 1000
	$(SWEEP).random_shapes 0 1000 cpu cpu:x86-64-v3 cpu:x86-64-v2

random-products: $(READY)
	$(SWEEP).random_products 0 1000

random-attention: $(READY)
	$(SWEEP).random_attention 0 500

random-convolutions: $(READY)
	$(SWEEP).random_convolutions 0 500

random-memory: $(READY)
	$(SWEEP).random_chains 0 500
	$(SWEEP).random_budgets 0 100

random-collectives: $(READY)
	$(SWEEP).random_collectives 0 200

# Needs QEMU: see CONTRIBUTING.md.
ON_ARM ?= test/codegen/test_lanes.py test/codegen/test_vector_math.py test/codegen/test_indexing.py \
	test/codegen/test_schedules.py test/codegen/cpu/test_draws.py \
	test/codegen/cpu/test_products.py test/transforms/test_product_fusion.py
arm: $(READY)
	$(SWEEP).random_programs 0 500 cpu:neoverse-n1
	$(SWEEP).random_programs 500 250 cpu:generic
	$(SWEEP).random_programs 750 250 cpu:neoverse-v2
	$(SWEEP).random_shapes 0 130 cpu:neoverse-n1
	$(SWEEP).random_products 0 250 cpu:neoverse-n1 cpu:generic
	PYTHONPATH=test "$(BIN)/pytest" -q -p sweeps.on_arm -k 'not outgrows_32_bits and not python_threads' $(ON_ARM)

# Shows that a refactoring leaves machine code and launch plans as they are in REVISION.
REVISION ?= HEAD
same-code: $(READY)
	$(SWEEP).same_code against $(REVISION)

# The whole suite on each release of torch that pyproject.toml allows, or on the RELEASES given.
# Each has an environment in TORCHES. One with a CUDA build of torch takes about 6 GB.
TORCHES ?= .torches
every-torch: $(READY)
	$(SWEEP).every_torch "$(abspath $(TORCHES))" $(RELEASES)

large: $(READY)
	$(SWEEP).large_tensors

fuzz: $(READY)
	REMELT_FUZZ_RUNS=20000 "$(BIN)/pytest" -q test/sweeps/test_fuzz.py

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
