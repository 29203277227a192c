# The Ascend back end's checks. None needs an NPU or the CANN toolkit.

ASCEND_BUILD ?= build/release
TORCH_DIR = $(shell $(VENV)/bin/python -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)')
TORCH_NPU := torch-npu==2.14.0 torch==2.14.0

.PHONY: test-ascend test-ascend-torch test-ascend-acl test-ascend-headers test-ascend-ge lint-ascend

test-ascend: $(ASCEND_BUILD)/.tests ## the Ascend kernels, on a host model of the device
	$(VENV)/bin/cmake --build $(ASCEND_BUILD) --target onepass_ascend_tests onepass_ascend_compare_on_model
	$(ASCEND_BUILD)/tests/ascend/onepass_ascend_tests --gtest_brief=1
	$(ASCEND_BUILD)/tests/ascend/onepass_ascend_compare_on_model

test-ascend-torch: $(ASCEND_BUILD)/.torch ## the PyTorch extension, on the same model
	$(VENV)/bin/cmake --build $(ASCEND_BUILD) --target onepass_ascend_torch_on_model
	ONEPASS_NPU_MODEL=$(abspath $(ASCEND_BUILD))/tests/ascend/libonepass_ascend_torch_on_model.so \
	  $(VENV)/bin/python -m pytest --quiet tests/ascend/torch

test-ascend-acl: build/acl/headers ## compile the code for a device against torch_npu's headers
	$(CXX) -std=c++20 -Wall -Wextra -Wshadow -Werror -Iinclude -Isrc -Iascend -isystem $</torch_npu/include \
	  -isystem $</torch/include -c ascend/torch/operators.cc -o build/acl/operators.o
	for name in calls compare; do \
	  $(CXX) -std=c++20 -Wall -Wextra -Wshadow -Werror -Iinclude -Iascend -Itests/cpp \
	    -isystem $</torch_npu/include -c tests/ascend/$$name.cc -o build/acl/$$name.o || exit 1; \
	done

test-ascend-headers: ## type-check the kernels against Huawei's headers, in ASC_DEVKIT and ASC_TOOLS
	$(PYTHON) tests/ascend/real_headers.py $(CLANG) $(ASC_DEVKIT) $(ASC_TOOLS)

test-ascend-ge: $(VENV)/.group-build $(VENV)/.group-lint ## on the graph engine in GE_INCLUDE_DIRS and GE_LIBRARIES
	$(if $(and $(GE_INCLUDE_DIRS),$(GE_LIBRARIES)),,$(error Set GE_INCLUDE_DIRS and GE_LIBRARIES))
	$(VENV)/bin/cmake -S . -B build/ge -G Ninja $(OPTIONS) -DONEPASS_BUILD_TESTS=ON -DCMAKE_UNITY_BUILD=ON \
	  -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  '-DONEPASS_GE_INCLUDE_DIRS=$(GE_INCLUDE_DIRS)' '-DONEPASS_GE_LIBRARIES=$(GE_LIBRARIES)'
	$(VENV)/bin/cmake --build build/ge --target onepass_ge_tests onepass_graph_example_on_model
	build/ge/tests/ascend/ge/onepass_ge_tests --gtest_brief=1
	build/ge/tests/ascend/ge/onepass_graph_example_on_model
	ls ascend/ge/op_graph/*.cc ascend/ge/op_host/*.cc tests/ascend/ge/*.cc examples/ascend/*.cc | \
	  xargs -n 1 -P $(JOBS) $(VENV)/bin/clang-tidy --quiet -p build/ge

lint-ascend: build/release/.torch $(VENV)/.group-lint
	$(call tidy,/ascend/)

$(ASCEND_BUILD)/.torch: $(ASCEND_BUILD)/.tests $(VENV)/.group-test
	$(VENV)/bin/cmake -S . -B $(ASCEND_BUILD) -DONEPASS_TORCH_DIR=$(TORCH_DIR)
	touch $@

# The wheels of torch-npu and of its own PyTorch carry the headers. They are never installed.
build/acl/headers: | $(VENV)/.created
	$(VENV)/bin/python -m pip download --quiet --disable-pip-version-check --no-deps \
	  --only-binary :all: --dest build/acl/wheel $(TORCH_NPU)
	unzip -qo 'build/acl/wheel/*.whl' '*/include/*' -d build/acl/wheel/headers
	mv build/acl/wheel/headers $@
	rm -r build/acl/wheel
