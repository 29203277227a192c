# Everything is installed into .venv and built under build/. `make help` lists the targets.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_OPTIONS ?=
CLANG ?= clang++
FUZZ_SECONDS ?= 1800

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Packages are installed without bytecode, which their first import has to leave behind.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
OPTIONS := -DONEPASS_DEPS_DIR=$(CURDIR)/build/deps $(CMAKE_OPTIONS)
CXX_FILES := $(shell find include src ascend bench tests examples -name '*.h' -o -name '*.cc' -o -name '*.cpp' -o -name '*.c')
ORT_HEADERS = $(shell sed -n 's/^onnxruntime_headers_INCLUDE_DIR:INTERNAL=//p' build/release/CMakeCache.txt)
UNBUILT := examples/cpp/example.cc tests/fuzz/api_fuzzer.cc
PACKAGE_FILES := CMakeLists.txt $(shell find cmake include src python -type f -not -name '*.pyc')

PRESETS := sanitize sanitize-short threads arm arm-short clang

.PHONY: help demo bench sweep scaling test test-cpp test-python $(PRESETS:%=test-%) test-nehalem \
  test-install test-package fuzz lint format clean

help: ## this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-20s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)
	@printf "%-20s %s\n" test-PRESET "the C++ tests in another build: $(PRESETS)"

demo: $(VENV)/.onepass $(VENV)/.group-demo ## quantize a small encoder, or MODEL=file.onnx, and time it
	@$(VENV)/bin/onepass demo $(if $(MODEL),"$(MODEL)") $(if $(INPUTS),--inputs "$(INPUTS)")

# Without a conda, oneDNN is left out.
include bench/onednn/onednn.mk
WITH_ONEDNN := $(if $(shell command -v $(CONDA)),onednn)
BENCH = $(VENV)/bin/onepass bench $(if $(WITH_ONEDNN),--onednn $(ONEDNN_PROGRAM)) \
  --json build/$@.json --markdown build/$@.md --plot build/$@.png

bench: $(VENV)/.onepass $(VENV)/.group-test $(WITH_ONEDNN) ## the listed cases, against every peer
	$(BENCH)

sweep: $(VENV)/.onepass $(VENV)/.group-test $(WITH_ONEDNN) ## grids of shapes, as heat maps
	$(BENCH) --sweep

scaling: build/release/.tests ## predict a layer's efficiency on 16 and 64 threads
	$(VENV)/bin/cmake --build build/release --target onepass_program_scaling
	build/release/tests/cpp/onepass_program_scaling

test: test-cpp test-ascend test-python ## the C++, Ascend and Python tests

test-cpp: build/release/.tests
	$(VENV)/bin/cmake --build build/release
	$(CTEST) build/release

test-python: $(VENV)/.onepass $(VENV)/.group-test
	ONEPASS_ORT_HEADERS=$(ORT_HEADERS) $(VENV)/bin/python -m pytest --quiet \
	  --numprocesses $(JOBS) --maxprocesses 4

CTEST = $(VENV)/bin/ctest --parallel $(JOBS) --output-on-failure --no-tests=error --test-dir

# The other builds are in CMakePresets.json.
build = $(VENV)/bin/cmake --preset $(1) $(CMAKE_OPTIONS) && $(VENV)/bin/cmake --build --preset $(1)

$(PRESETS:%=test-%): test-%: $(VENV)/.group-build
	$(call build,$*)
	$(VENV)/bin/ctest --preset $* --parallel $(JOBS)

FILTER ?= *
test-nehalem: build/release/.tests ## the C++ tests for x86 without AVX, under qemu
	$(VENV)/bin/cmake --build build/release --target onepass_tests
	qemu-x86_64 -cpu Nehalem build/release/tests/cpp/onepass_tests --gtest_brief=1 --gtest_filter='$(FILTER)'

test-install: $(VENV)/.group-build ## the C++ example, with find_package and with add_subdirectory
	$(call build,shared)
	cmake --install build/shared --prefix build/prefix
	! nm -DC --defined-only build/shared/libonepass.so | grep -v ' onepass::'
	! nm -DC --defined-only build/shared/libonepass.so | grep -E 'onepass::(cpu|Checker)'
	cmake -S examples/cpp -B build/installed -G Ninja -DCMAKE_PREFIX_PATH=$(CURDIR)/build/prefix
	cmake -S examples/cpp -B build/embedded -G Ninja $(OPTIONS) \
	  -DONEPASS_SOURCE_DIR=$(CURDIR) -DONEPASS_TARGETS=HWY_SSE2
	for way in installed embedded; do cmake --build build/$$way && build/$$way/example || exit 1; done

test-package: dist/.wheel $(VENV)/.group-test ## the wheel, the sdist and a git URL, each in a new environment
	rm -f dist/*.tar.gz
	$(VENV)/bin/python -c 'from scikit_build_core.build import build_sdist; build_sdist("dist")'
	CMAKE_ARGS='$(OPTIONS)' $(VENV)/bin/python -m pytest --quiet tests/package

# A call takes dozens of bytes to describe, so inputs have their full length from the start.
fuzz: $(VENV)/.group-build ## the C++ API under libFuzzer, ASan and UBSan, for FUZZ_SECONDS
	$(call build,fuzz)
	mkdir -p build/fuzz/corpus
	build/fuzz/tests/fuzz/onepass_fuzzer build/fuzz/corpus -max_total_time=$(FUZZ_SECONDS) \
	  -max_len=512 -len_control=0 -timeout=60 -artifact_prefix=build/fuzz/

# Checks the build's translation units that grep selects. Most hold a whole layer's sources.
tidy = sed -n 's/^ *"file": "\(.*\)".*/\1/p' build/release/compile_commands.json | grep $(1) | \
  xargs -d '\n' -n 1 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet -p build/release

lint: build/release/.tests $(VENV)/.group-lint $(VENV)/.group-test lint-ascend ## format and static checks
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	PYTHONPATH=python $(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/python .ci/check_includes.py
	$(call tidy,-v -e /ascend/ -e /bench/onednn/ -e /site-packages/)
	$(VENV)/bin/clang-tidy --quiet $(UNBUILT) -- -std=c++20 -Iinclude -Isrc
	$(VENV)/bin/clang-tidy --quiet examples/c/embed.c -- -std=c11 -isystem $(ORT_HEADERS)

format: $(VENV)/.group-lint ## reformat the C++ and Python code
	$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff format .

clean: ## remove the builds and the environment
	rm -rf build dist $(VENV)

include ascend/ascend.mk
include tests/mindspore/mindspore.mk
include tests/python/oldest.mk

$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	touch $@

# One stamp for each dependency group of pyproject.toml.
$(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(PIP) --no-compile --group $*
	touch $@

# The package and the C++ tests share build/release, so the kernels are compiled once.
$(VENV)/.onepass: $(VENV)/.group-build $(PACKAGE_FILES)
	@echo "Building onepass. The first build takes a few minutes."
	CMAKE_ARGS='$(OPTIONS) -DCMAKE_EXPORT_COMPILE_COMMANDS=ON' \
	  $(PIP) --no-build-isolation --config-settings build-dir=build/release .
	touch $@

dist/.wheel: $(VENV)/.onepass $(VENV)/.group-package
	rm -rf dist/*.whl build/wheel
	CMAKE_ARGS='$(OPTIONS)' $(VENV)/bin/python -m pip wheel --quiet --disable-pip-version-check \
	  --no-deps --no-build-isolation --config-settings build-dir=build/release --wheel-dir build/wheel .
	$(VENV)/bin/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	touch $@

build/release/.tests: $(VENV)/.onepass
	$(VENV)/bin/cmake -S . -B build/release -DONEPASS_BUILD_TESTS=ON
	touch $@
