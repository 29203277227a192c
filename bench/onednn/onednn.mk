# oneDNN as a peer. It and Google Benchmark come from conda-forge.

CONDA ?= micromamba
ONEDNN_PREFIX := $(CURDIR)/build/onednn-prefix
ONEDNN_PROGRAM := build/release/bench/onednn/onepass_onednn

.PHONY: onednn lint-onednn

onednn: build/release/.onednn
	$(VENV)/bin/cmake --build build/release --target onepass_onednn

lint-onednn: build/release/.onednn $(VENV)/.group-lint
	ls bench/onednn/*.cc | xargs -n 1 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet \
	  --header-filter='/bench/onednn/' -p build/release

build/release/.onednn: $(VENV)/.onepass | $(ONEDNN_PREFIX)
	$(VENV)/bin/cmake -S . -B build/release -DONEPASS_BUILD_ONEDNN_BENCH=ON \
	  -Ddnnl_ROOT=$(ONEDNN_PREFIX) -Dbenchmark_ROOT=$(ONEDNN_PREFIX)
	touch $@

$(ONEDNN_PREFIX):
	$(CONDA) create --yes --quiet --prefix $@ --override-channels --channel conda-forge onednn benchmark
