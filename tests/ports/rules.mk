# Checks the kernels for other processors and systems, from an x86-64 Debian 12.
PORTS_ENV ?= .venv-ports
ARM := $(abspath $(PORTS_ENV))/arm
ARM_CPU ?= neoverse-n1
ARM_TESTS ?= $(addprefix tests/layers/backends/test_,cpu.py cpu_backward.py cpu_experts.py cpu_integers.py \
  recurrence.py selection.py) tests/layers/quantization/test_quantized.py

.PHONY: test-arm count-instructions test-systems

# The tests run in a copy, because the Arm build has the same file name as the native one. The two sets
# differ only in their integer products.
test-arm: build/arm/built
	cd build/arm && rm -rf tests && find layers -name '*.py' -delete
	tar -c --exclude='*.so' --exclude=__pycache__ layers tests pyproject.toml | tar -x -C build/arm
	cd build/arm && PYTHONHOME=$(ARM)/root/usr PYTHONPATH=$(ARM)/site-packages OMP_WAIT_POLICY=PASSIVE \
	  qemu-aarch64-static -cpu $(ARM_CPU) -L $(ARM)/root $(ARM)/root/usr/bin/python3.11 \
	  -m pytest --assert=plain -p tests.ports.emulated $(ARM_TESTS) \
	  -k "neon_dot or (neon and (test_quantized or integers))" $(ARGS)

# The root's headers come last, after the cross compiler's own C library.
build/arm/built: .venv/runtime $(ARM)/root/installed $(ARM)/site-packages/installed setup.py $(NATIVE)
	rm -rf $(@D)
	CC=aarch64-linux-gnu-gcc CXX=aarch64-linux-gnu-g++ \
	  LDSHARED="aarch64-linux-gnu-g++ -shared" LDCXXSHARED="aarch64-linux-gnu-g++ -shared" \
	  CPPFLAGS="-I$(ARM)/root/usr/include/python3.11 -idirafter $(ARM)/root/usr/include" \
	  $(BIN)/python setup.py --quiet build_ext --build-lib $(@D) --build-temp $(@D)/objects
	test -f $(@D)/layers/backends/cpu/_kernels.abi3.so
	touch $@

count-instructions: build/count/aarch64/launch build/count/x86_64/launch
	$(BIN)/python tests/ports/instructions.py build/count $(ARGS)

# These programs link the very objects that setup.py compiles.
ISA := objects/layers/backends/cpu/csrc/isa
LINK_LAUNCH = mkdir -p $(@D) && $(notdir $(@D))-linux-gnu-g++ -std=c++17 -static -Ilayers/backends/cpu/csrc -o $@ $<

build/count/aarch64/launch: tests/ports/launch.cpp build/arm/built
	$(LINK_LAUNCH) build/arm/$(ISA)/neon.o build/arm/$(ISA)/neon_dot.o

build/count/x86_64/launch: tests/ports/launch.cpp build/x86/built
	$(LINK_LAUNCH) build/x86/$(ISA)/avx2.o

build/x86/built: .venv/runtime setup.py $(NATIVE)
	rm -rf $(@D)
	$(BIN)/python setup.py --quiet build_ext --build-lib $(@D) --build-temp $(@D)/objects
	touch $@

# apt keeps a state of its own here, in which nothing is installed, so it fetches every dependency.
ARM_APT := apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Dir::Cache=$(ARM)/apt \
  -o Dir::State::Lists=$(ARM)/apt/lists -o Dir::State::status=$(ARM)/apt/status

$(ARM)/root/installed:
	mkdir -p $(ARM)/apt/lists/partial $(ARM)/apt/archives/partial && touch $(ARM)/apt/status
	$(ARM_APT) update
	$(ARM_APT) install --download-only --no-install-recommends python3.11 libpython3.11-dev libstdc++6
	for package in $(ARM)/apt/archives/*.deb; do dpkg -x $$package $(@D); done
	touch $@

# Later torch wheels for Arm are CUDA builds. pip would judge this one's needs by the host, and add CUDA too.
# Under any other folder name, Hypothesis would take torch for our code, and parse all of it.
ARM_PIP := $(BIN)/pip install --quiet --target $(ARM)/site-packages --python-version 3.11 --only-binary=:all: \
  --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64

$(ARM)/site-packages/installed: | .venv/runtime
	rm -rf $(@D)
	$(ARM_PIP) --no-deps torch==2.10.0
	$(ARM_PIP) filelock fsspec jinja2 networkx numpy sympy typing-extensions \
	  $$(grep -E '^(hypothesis|pytest)==' requirements-dev.txt)
	touch $@

# Each system gets the Python code checked against its standard library, and the kernels compiled by Clang.
SYSTEMS := aarch64-macos x86_64-windows-gnu
OBJECTS := $(patsubst %.cpp,%.o,$(filter %.cpp,$(NATIVE)))
CLANG := $(PORTS_ENV)/zig/ziglang/zig c++ -std=c++17 -O0 -g0 -DPy_LIMITED_API=0x030A0000 -Ilayers/backends/cpu/csrc

test-systems: .venv/tools $(foreach system,$(SYSTEMS),$(addprefix build/$(system)/,$(OBJECTS)))
	$(BIN)/mypy --platform darwin --cache-dir build/aarch64-macos/mypy
	$(BIN)/mypy --platform win32 --cache-dir build/x86_64-windows-gnu/mypy

# Python's headers for Linux serve for macOS too.
build/aarch64-macos/%.o: %.cpp $(NATIVE) $(PORTS_ENV)/zig/installed
	mkdir -p $(@D)
	$(CLANG) -target aarch64-macos -I$$($(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))") -c $< -o $@

build/x86_64-windows-gnu/%.o: %.cpp $(NATIVE) $(PORTS_ENV)/zig/installed $(PORTS_ENV)/windows/installed
	mkdir -p $(@D)
	$(CLANG) -target x86_64-windows-gnu -I$(PORTS_ENV)/windows/include -c $< -o $@

# Zig is a Clang that brings the C and C++ headers of both systems.
$(PORTS_ENV)/zig/installed: | .venv/runtime
	$(BIN)/pip install --quiet --upgrade --target $(@D) ziglang==0.17.1
	touch $@

$(PORTS_ENV)/windows/installed:
	micromamba create --quiet --yes --platform win-64 --no-deps --prefix $(abspath $(@D)) -c conda-forge python=3.10
	touch $@
