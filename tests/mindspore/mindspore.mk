# The MindSpore front end's tests. They have an environment of their own, as MindSpore needs NumPy 1.

MINDSPORE_VENV ?= build/mindspore
MINDSPORE_PIP := $(MINDSPORE_VENV)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: test-mindspore

test-mindspore: $(MINDSPORE_VENV)/.onepass ## the MindSpore front end, with MindSpore itself
	$(MINDSPORE_VENV)/bin/python -m pytest --quiet tests/mindspore

$(MINDSPORE_VENV)/.created:
	$(PYTHON) -m venv $(MINDSPORE_VENV)
	$(MINDSPORE_PIP) --upgrade 'pip>=25.1'
	touch $@

# The second command replaces an earlier build of the same version.
$(MINDSPORE_VENV)/.onepass: $(MINDSPORE_VENV)/.created pyproject.toml dist/.wheel
	$(MINDSPORE_PIP) --no-compile --group mindspore dist/*.whl
	$(MINDSPORE_PIP) --no-deps --force-reinstall dist/*.whl
	touch $@
