# Each target makes its own environment in .venv. Pass flags with ARGS="...".
PYTHON ?= python3
PROMPT ?= What is the capital of France?
export PROMPT
BIN := .venv/bin
NATIVE := $(wildcard layers/backends/cpu/csrc/*)

.PHONY: generate test lint benchmark sanitize

generate: .venv/built
	@$(BIN)/python scripts/generate.py --prompt "$$PROMPT" $(ARGS)

# Idle OpenMP threads spin by default, and would take the other worker's cores.
test: .venv/built .venv/tools
	OMP_WAIT_POLICY=PASSIVE $(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/built .venv/tools
	$(BIN)/python scripts/benchmark.py $(ARGS)

# The kernel tests under AddressSanitizer and UBSan, in a copy so that the normal build stays. Needs GCC.
sanitize: .venv/built .venv/tools
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r layers models tests setup.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && rm -f layers/backends/cpu/*.so && \
	  CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" LDFLAGS="-fsanitize=address,undefined" \
	  ../../$(BIN)/python setup.py --quiet build_ext --inplace && \
	  LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	  ../../$(BIN)/python -m pytest -s tests/layers/backends/test_cpu.py tests/models/test_replay.py \
	    "tests/layers/attention/test_cache.py::test_cache_beside_a_brute_force_model[cpu]"

.venv/runtime: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

.venv/tools: .venv/runtime requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt
	touch $@

.venv/built: .venv/runtime pyproject.toml setup.py $(NATIVE)
	rm -f layers/backends/cpu/*.so
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@
