# The Python tests on the oldest versions that pyproject.toml declares, in an environment of their own.

OLDEST_PYTHON ?= python3.10
OLDEST_VENV ?= build/oldest
OLDEST_PIP := $(OLDEST_VENV)/bin/python -m pip install --quiet --disable-pip-version-check
OLDEST_PYTEST = ONEPASS_ORT_HEADERS=$(ORT_HEADERS) $(OLDEST_VENV)/bin/python -m pytest --quiet \
  --numprocesses $(JOBS) --maxprocesses 4
# Transformers 4 and what it needs lie in a folder that goes before the environment's own.
TRANSFORMERS_4 := $(abspath $(OLDEST_VENV))/transformers-4

.PHONY: test-oldest

test-oldest: $(OLDEST_VENV)/.onepass ## the Python tests on the oldest versions, and on Transformers 4.57
	$(OLDEST_PYTEST)
	PYTHONPATH=$(TRANSFORMERS_4) $(OLDEST_PYTEST) tests/python/torch

$(OLDEST_VENV)/.packages: pyproject.toml
	$(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_PIP) --upgrade 'pip>=25.1'
	$(OLDEST_PIP) --no-compile --group oldest
	rm -rf $(TRANSFORMERS_4)
	$(OLDEST_PIP) --no-compile --group transformers-4 --target $(TRANSFORMERS_4) --no-warn-conflicts
	touch $@

# The second command replaces an earlier build of the same version.
$(OLDEST_VENV)/.onepass: $(OLDEST_VENV)/.packages dist/.wheel
	$(OLDEST_PIP) "$$(echo dist/*.whl)[torch,onnx,plot]"
	$(OLDEST_PIP) --no-deps --force-reinstall dist/*.whl
	touch $@
