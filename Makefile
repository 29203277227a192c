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
CXX_FILES := $(shell find include src ascend bench tests examples -name '*.h' -o -name '*.cc')
UNBUILT := examples/cpp/example.cc tests/fuzz/api_fuzzer.cc
TIDIED := $(shell find src tests/cpp -name '*.cc')
PACKAGE_FILES := CMakeLists.txt $(shell find cmake include src python -type f -not -name '*.pyc')

.PHONY: help demo bench sweep test test-cpp test-python test-sanitize test-sanitize-short \
  test-threads test-emulated test-emulated-short test-arm test-arm-short test-nehalem \
  test-nehalem-short test-clang test-install test-package fuzz lint format clean

help: ## this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-20s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: $(VENV)/.onepass ## build, install and run a short benchmark
	$(VENV)/bin/onepass bench --quick

# Without a conda, oneDNN is left out.
include bench/onednn/onednn.mk
WITH_ONEDNN := $(if $(shell command -v $(CONDA)),onednn)
BENCH = $(VENV)/bin/onepass bench $(if $(WITH_ONEDNN),--onednn $(ONEDNN_PROGRAM)) \
  --json build/$@.json --markdown build/$@.md --plot build/$@.png

bench: $(VENV)/.onepass $(VENV)/.group-test $(WITH_ONEDNN) ## the listed cases, against every peer
	$(BENCH)

sweep: $(VENV)/.onepass $(VENV)/.group-test $(WITH_ONEDNN) ## grids of shapes, as heat maps
	$(BENCH) --sweep

test: test-cpp test-ascend test-python ## the C++, Ascend and Python tests

test-cpp: build/release/.tests
	$(VENV)/bin/cmake --build build/release
	$(CTEST) build/release

test-python: $(VENV)/.onepass $(VENV)/.group-test
	$(VENV)/bin/python -m pytest --quiet

# $(call build,name,options) configures and builds build/name.
build = $(VENV)/bin/cmake -S . -B build/$(1) -G Ninja $(OPTIONS) $(2) && $(VENV)/bin/cmake --build build/$(1)
CTEST = $(VENV)/bin/ctest --parallel $(JOBS) --output-on-failure --no-tests=error --test-dir

# Sanitized kernels compile slowly, so only the baseline and AVX2 are built, and inlining is not
# forced (which is what __OPTIMIZE__ controls).
SANITIZED_TARGETS ?= HWY_AVX2
SANITIZED := -DCMAKE_BUILD_TYPE=Sanitize -DONEPASS_TARGETS='$(SANITIZED_TARGETS)' \
  -DCMAKE_CXX_FLAGS_SANITIZE='-O1 -g1 -U__OPTIMIZE__ -fno-sanitize-address-use-after-scope'
ASAN := -DONEPASS_SANITIZE=address,undefined

# $(call quickly,target) gives the options of a build that is made to finish soon.
quickly = -DCMAKE_BUILD_TYPE=Quick -DCMAKE_CXX_FLAGS_QUICK='-Og -U__OPTIMIZE__ -fno-sanitize-address-use-after-scope' \
  -DONEPASS_TARGETS=$(1)

test-sanitize: $(VENV)/.group-build ## the C++ tests under ASan and UBSan
	$(call build,sanitize,$(SANITIZED) $(ASAN) -DONEPASS_BUILD_TESTS=ON)
	$(CTEST) build/sanitize

LONGEST := OutputsTooLarge|SlicesOfEveryKind|MoreThreads|AHundredSteps|/(hi)?float8

test-sanitize-short: $(VENV)/.group-build ## most of those, on the baseline target alone
	$(call build,sanitize-short,$(call quickly,HWY_SSE2) $(ASAN) -DONEPASS_BUILD_TESTS=ON)
	ASAN_OPTIONS=quarantine_size_mb=16 $(CTEST) build/sanitize-short -E '$(LONGEST)'

test-threads: $(VENV)/.group-build ## concurrent calls under ThreadSanitizer, on the baseline target
	$(call build,threads,$(call quickly,HWY_SSE2) -DONEPASS_SANITIZE=thread -DONEPASS_BUILD_TESTS=ON) \
	  --target onepass_concurrent_tests
	build/threads/tests/cpp/onepass_concurrent_tests --gtest_brief=1 --gtest_filter='Concurrent.*'

test-emulated: test-arm test-nehalem ## the C++ tests for Arm, and for x86 without AVX, under qemu

test-emulated-short: test-arm-short test-nehalem-short ## some of those, from a quicker build

SHORT := Conversion|RowsThatDefeatAPivot|NonFiniteRows/int8|NarrowRows|GroupNorm.NaN|Float32Sweep/gelu|QuantizedLinear.EveryTail|IsTheLstm
FILTER := .
test-arm-short test-nehalem-short: FILTER := $(SHORT)
test-arm-short: ARM_OPTIONS := $(call quickly,HWY_SVE)

# SVE runs at 512 bits.
test-arm test-arm-short: $(VENV)/.group-build
	$(call build,$(@:test-%=%),--toolchain cmake/aarch64.cmake -DONEPASS_BUILD_TESTS=ON \
	  -Dgtest_ROOT=/usr/src/googletest $(ARM_OPTIONS))
	QEMU_CPU=max,sve-default-vector-length=64 $(CTEST) build/$(@:test-%=%) -R '$(FILTER)'

test-nehalem test-nehalem-short: build/release/.tests
	$(VENV)/bin/cmake --build build/release --target onepass_tests
	qemu-x86_64 -cpu Nehalem build/release/tests/cpp/onepass_tests --gtest_brief=1 \
	  --gtest_filter='*$(subst |,*:*,$(FILTER))*'

test-clang: $(VENV)/.group-build ## everything built by Clang without a warning, and the C++ tests
	$(call build,clang,-DCMAKE_CXX_COMPILER=$(CLANG) -DONEPASS_WERROR=ON -DONEPASS_BUILD_TESTS=ON \
	  -DONEPASS_BUILD_PYTHON=ON -DONEPASS_BUILD_ONNXRUNTIME=ON -DONEPASS_BUILD_MINDSPORE=ON \
	  -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python)
	$(CTEST) build/clang

test-install: $(VENV)/.group-build ## the C++ example, with find_package and with add_subdirectory
	$(call build,shared,-DBUILD_SHARED_LIBS=ON -DONEPASS_TARGETS=HWY_AVX2)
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
	$(call build,fuzz,$(SANITIZED) $(ASAN) -DONEPASS_BUILD_FUZZER=ON -DCMAKE_CXX_COMPILER=$(CLANG))
	mkdir -p build/fuzz/corpus
	build/fuzz/tests/fuzz/onepass_fuzzer build/fuzz/corpus -max_total_time=$(FUZZ_SECONDS) \
	  -max_len=512 -len_control=0 -timeout=60 -artifact_prefix=build/fuzz/

lint: lint-ascend build/release/.tests $(VENV)/.group-lint $(VENV)/.group-test ## format and static checks
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	echo $(TIDIED) | xargs -n 1 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet -p build/release
	$(VENV)/bin/clang-tidy --quiet $(UNBUILT) -- -std=c++20 -Iinclude -Isrc

format: $(VENV)/.group-lint ## reformat the C++ and Python code
	$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff format .

clean: ## remove the builds and the environment
	rm -rf build dist $(VENV)

include ascend/ascend.mk
include tests/mindspore/mindspore.mk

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

dist/.wheel: $(VENV)/.onepass
	rm -f dist/*.whl
	CMAKE_ARGS='$(OPTIONS)' $(VENV)/bin/python -m pip wheel --quiet --disable-pip-version-check \
	  --no-deps --no-build-isolation --config-settings build-dir=build/release --wheel-dir dist .
	touch $@

build/release/.tests: $(VENV)/.onepass
	$(VENV)/bin/cmake -S . -B build/release -DONEPASS_BUILD_TESTS=ON
	touch $@
