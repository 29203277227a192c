# oneDNN as a peer. It and Google Benchmark come from conda-forge.

CONDA ?= micromamba
ONEDNN_PREFIX := $(CURDIR)/build/onednn-prefix
ONEDNN_PROGRAM := build/release/bench/onednn/onepass_onednn

.PHONY: onednn lint-onednn

onednn: build/release/.onednn
	$(VENV)/bin/cmake --build build/release --target onepass_onednn

lint-onednn: build/release/.onednn $(VENV)/.group-lint
	$(call tidy,/bench/onednn/)

build/release/.onednn: $(VENV)/.onepass | $(ONEDNN_PREFIX)
	$(VENV)/bin/cmake -S . -B build/release -DONEPASS_BUILD_ONEDNN_BENCH=ON \
	  -Ddnnl_ROOT=$(ONEDNN_PREFIX) -Dbenchmark_ROOT=$(ONEDNN_PREFIX)
	touch $@

$(ONEDNN_PREFIX):
	$(CONDA) create --yes --quiet --prefix $@ --override-channels --channel conda-forge onednn benchmark
