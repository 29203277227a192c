# Everything is installed into .venv and built under build/. `make help` lists the targets.

PYTHON ?= python3
VENV ?= .venv
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
CMAKE_OPTIONS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)

PIP := $(VENV)/bin/python -m pip install --quiet --disable-pip-version-check
OPTIONS := -DONEPASS_DEPS_DIR=$(CURDIR)/build/deps $(CMAKE_OPTIONS)
CXX_FILES := $(shell find include src tests -name '*.h' -o -name '*.cc')
PACKAGE_FILES := CMakeLists.txt $(shell find cmake include src python -type f -not -name '*.pyc')

.PHONY: help demo bench test test-cpp test-python test-sanitize lint format clean

help: ## this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-14s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.onepass ## build, install and run a short benchmark
	$(VENV)/bin/onepass bench --quick

bench: $(VENV)/.onepass $(VENV)/.group-test ## the full benchmark, against PyTorch and ONNX Runtime
	$(VENV)/bin/onepass bench --json build/bench.json --markdown build/bench.md --plot build/bench.png

test: test-cpp test-python ## the C++ and Python tests

test-cpp: build/release/.tests
	$(VENV)/bin/cmake --build build/release
	$(VENV)/bin/ctest --test-dir build/release --parallel $(JOBS) --output-on-failure --no-tests=error

test-python: $(VENV)/.onepass $(VENV)/.group-test
	$(VENV)/bin/python -m pytest --quiet

# Sanitized kernels compile slowly, so only the baseline and AVX2 are built, and inlining is not
# forced (which is what __OPTIMIZE__ controls).
test-sanitize: $(VENV)/.group-build ## the C++ tests under ASan and UBSan
	$(VENV)/bin/cmake -S . -B build/sanitize -G Ninja $(OPTIONS) -DONEPASS_BUILD_TESTS=ON \
	  -DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS_SANITIZE='-O1 -g1 -U__OPTIMIZE__ -fno-sanitize-address-use-after-scope' \
	  -DONEPASS_SANITIZE=address,undefined -DONEPASS_TARGETS=HWY_AVX2
	$(VENV)/bin/cmake --build build/sanitize
	$(VENV)/bin/ctest --test-dir build/sanitize --parallel $(JOBS) --output-on-failure --no-tests=error

lint: build/release/.tests $(VENV)/.group-lint $(VENV)/.group-test ## format and static checks
	$(VENV)/bin/clang-format --dry-run --Werror $(CXX_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	echo $(filter %.cc,$(CXX_FILES)) | xargs -n 1 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet -p build/release

format: $(VENV)/.group-lint ## reformat the C++ and Python code
	$(VENV)/bin/clang-format -i $(CXX_FILES)
	$(VENV)/bin/ruff format .

clean: ## remove the builds and the environment
	rm -rf build $(VENV)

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

build/release/.tests: $(VENV)/.onepass
	$(VENV)/bin/cmake -S . -B build/release -DONEPASS_BUILD_TESTS=ON
	touch $@
