# The daily commands. Each first sets up whatever it needs; see CONTRIBUTING.md.
SHELL := bash
.SHELLFLAGS := -euo pipefail -c
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.DEFAULT_GOAL := build

# tools/setup.sh writes this file, and every recipe reads it: .venv and LLVM come first on PATH.
export BASH_ENV := $(CURDIR)/build/env.sh

JOBS ?= $(shell nproc)
WORKERS ?= 2
CONFIGURE = cmake -S . -G Ninja --log-level=WARNING -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
            -DROCKE_LLVM_HINT="$$LLVM_DIR" -DROCKE_APART="$(APART)"
CXX_FILES = $(shell find include src tests examples -name '*.cpp' -o -name '*.h' -o -name '*.c')

.PHONY: build setup demo test lint format test-cpp test-sanitized test-python wheel clean \
        build-tests test-threads test-vllm user-tools developer-tools

# The script must see the user's own environment, not the one that it wrote last time.
user-tools developer-tools: BASH_ENV :=
user-tools:
	@tools/setup.sh user

developer-tools:
	@tools/setup.sh developer

build: user-tools
	@$(CONFIGURE) -B build/release $(CMAKE_ARGS) >/dev/null
	@cmake --build build/release -j $(JOBS) --target rocke_in_place rocke_lean rocke_core \
	       rocke-bundle rocke-replay
	@ln -sf "$(CURDIR)"/build/release/bin/rocke-{bundle,replay} .venv/bin/

setup: developer-tools build

demo: build
	rocke run gemm --device "$${ROCKE_DEVICE:-emu:gfx950}"

test: lint test-cpp test-sanitized test-python

lint: build-tests
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check --quiet .
	ruff check --quiet .
	mypy
	python tools/tidy.py build/release --jobs $(JOBS)

format: developer-tools
	@clang-format -i $(CXX_FILES)
	ruff check --quiet --fix-only .
	ruff format --quiet .

build-tests: setup
	@$(CONFIGURE) -B build/release -DROCKE_TESTS=ON >/dev/null
	cmake --build build/release -j $(JOBS)

test-cpp: build-tests
	ctest --test-dir build/release -j $(JOBS) --output-on-failure

# Clang builds this one: it has libFuzzer, and a second compiler catches what the first lets by.
test-sanitized: developer-tools
	@$(CONFIGURE) -B build/sanitized -DCMAKE_CXX_COMPILER=clang++ -DROCKE_SANITIZE=ON \
	              -DROCKE_TESTS=ON -DROCKE_PYTHON=OFF $(CMAKE_ARGS) >/dev/null
	cmake --build build/sanitized -j $(JOBS)
	ctest --test-dir build/sanitized -j $(JOBS) --output-on-failure

# Not part of `make test`, where the same program runs without the sanitizer.
test-threads: developer-tools
	@$(CONFIGURE) -B build/threads -DROCKE_SANITIZE_THREADS=ON -DROCKE_TESTS=ON -DROCKE_PYTHON=OFF \
	              $(CMAKE_ARGS) >/dev/null
	cmake --build build/threads -j $(JOBS) --target thread_tests
	ctest --test-dir build/threads -R '^threads' --output-on-failure

test-python: setup
	pytest -n $(WORKERS) $(PYTEST_ARGS)

# Not part of `make test`: it fetches vLLM's wheel, and runs its engine on the emulator.
test-vllm: setup
	@tests/vllm/setup.sh build/vllm
	build/vllm/bin/python -m pytest tests/vllm $(PYTEST_ARGS)

# The compiler has the name that CMake gives it, so that ccache serves what `make` compiled. With no
# patcher, a library that the wheel would have to carry is an error.
wheel: developer-tools
	rm -rf build/unrepaired
	CXX="$${CXX:-c++}" pip wheel --quiet --no-deps --no-build-isolation -C build-dir=build/wheel \
	                             -w build/unrepaired .
	auditwheel repair --patcher none --plat manylinux_2_35_$$(uname -m) -w dist \
	                  build/unrepaired/*.whl

clean:
	rm -rf build dist python/rocke/_native*
