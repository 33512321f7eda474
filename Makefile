# Each target makes its own environment, most of them in .venv. Pass flags with ARGS="...".
PYTHON ?= python3
PROMPT ?= What is the capital of France?
export PROMPT
BIN := .venv/bin
OLDEST_PYTHON ?= python3.10
OLDEST_ENV ?= .venv-oldest
NEWEST_ENV ?= .venv-newest
VLLM_ENV ?= .venv-vllm
NPU_ENV ?= .venv-npu
VLLM := 0.35.0
NATIVE := $(shell find layers/backends/cpu/csrc -type f)

.PHONY: generate test test-oldest test-newest test-vllm test-npu lint benchmark benchmark-vllm sanitize

generate: .venv/built
	@$(BIN)/python scripts/generate.py --prompt "$$PROMPT" $(ARGS)

# Idle OpenMP threads spin by default, and would take the other worker's cores.
test test-oldest test-newest test-npu: export OMP_WAIT_POLICY = PASSIVE
PYTEST := -m pytest --numprocesses 2 --dist worksteal

test: .venv/built .venv/tools
	$(BIN)/python $(PYTEST) $(ARGS)

test-oldest: $(OLDEST_ENV)/built
	$(OLDEST_ENV)/bin/python $(PYTEST) $(ARGS)

test-newest: $(NEWEST_ENV)/built
	$(NEWEST_ENV)/bin/python $(PYTEST) $(ARGS)

test-vllm: $(VLLM_ENV)/built $(VLLM_ENV)/kernels
	$(VLLM_ENV)/bin/python -m pytest tests/vllm $(ARGS)

# The real torch_npu over a CANN that computes nothing. Only the tests that use a device run.
NPU_TESTS ?= tests/layers tests/models/test_npu.py tests/models/test_on_device.py
test-npu: export LD_LIBRARY_PATH = $(abspath $(NPU_ENV))/cann
test-npu: export TASK_QUEUE_ENABLE = 0
test-npu: export PYTORCH_NPU_ALLOC_CONF = expandable_segments:False
test-npu: $(NPU_ENV)/cann/libnullcann.so
	$(NPU_ENV)/bin/python $(PYTEST) --device npu --null-cann $(NPU_TESTS) $(ARGS)

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/built .venv/tools
	$(BIN)/python scripts/benchmark.py $(ARGS)

benchmark-vllm: $(VLLM_ENV)/built $(VLLM_ENV)/kernels
	$(VLLM_ENV)/bin/python -m benchmarks.vllm_attention $(ARGS)

# The kernel tests under AddressSanitizer and UBSan, in a copy so that the normal build stays. Needs GCC.
sanitize: .venv/built .venv/tools
	rm -rf build/sanitize && mkdir -p build/sanitize
	cp -r layers models benchmarks tests setup.py pyproject.toml README.md LICENSE build/sanitize
	cd build/sanitize && rm -f layers/backends/cpu/*.so && \
	  CXXFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" LDFLAGS="-fsanitize=address,undefined" \
	  ../../$(BIN)/python setup.py --quiet build_ext --inplace && \
	  LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
	  ../../$(BIN)/python -m pytest -s tests/layers/backends/test_cpu*.py tests/layers/quantization/test_quantized.py \
	    tests/models/replay/test_replay.py tests/layers/functional/test_flash*.py \
	    tests/layers/cache/test_paged.py "tests/layers/cache/test_cache.py::test_cache_beside_a_brute_force_model[cpu]"

.venv/runtime: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	touch $@

.venv/tools: .venv/runtime requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements.txt -r requirements-dev.txt
	touch $@

# This environment and the next two are kept if they are there already, so they can bring a CPU build of torch.
$(OLDEST_ENV)/runtime: requirements-oldest.txt
	test -x $(@D)/bin/python || $(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

$(NEWEST_ENV)/runtime: requirements-newest.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	touch $@

# vLLM's wheel, without its CUDA dependencies. It has no CPU kernels, so those come from its source archive.
$(VLLM_ENV)/runtime: requirements-vllm.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -r $<
	VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$(VLLM) $(@D)/bin/python -m pip download --quiet \
	  --no-deps --no-build-isolation --no-binary vllm --dest $(@D) vllm==$(VLLM)
	tar -xOf $(@D)/vllm-$(VLLM).tar.gz vllm-$(VLLM)/requirements/common.txt > $(@D)/common.txt
	$(@D)/bin/python -m pip install --quiet -r $< -r $(@D)/common.txt
	$(@D)/bin/python -m pip uninstall --quiet --yes triton
	$(@D)/bin/python -m pip install --quiet --no-deps vllm==$(VLLM) --editable tests/vllm/cpu_platform
	touch $@

$(VLLM_ENV)/kernels: $(VLLM_ENV)/runtime tests/vllm/cpu_platform/build_kernels.py
	$(@D)/bin/python tests/vllm/cpu_platform/build_kernels.py $(@D)/vllm-$(VLLM).tar.gz
	touch $@

# CPU_WHEELS is the index of PyTorch's CPU builds, unless pip finds one already.
$(NPU_ENV)/runtime: requirements-npu.txt
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile $(CPU_WHEELS:%=--extra-index-url %) -r $<
	touch $@

$(NPU_ENV)/cann/libnullcann.so: $(NPU_ENV)/runtime tests/support/null_cann/build.py tests/support/null_cann/runtime.c
	$(NPU_ENV)/bin/python tests/support/null_cann/build.py $(@D)

# The environments share one build of the kernels, which serves every Python and torch.
.venv/built $(OLDEST_ENV)/built $(NEWEST_ENV)/built $(VLLM_ENV)/built: %/built: %/runtime pyproject.toml setup.py $(NATIVE)
	rm -f layers/backends/cpu/*.so
	$(@D)/bin/python -m pip install --quiet --no-deps --editable .
	touch $@

include tests/ports/rules.mk
