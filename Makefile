PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
EXTRAS := quantized,lab,ray,serve,dev

.PHONY: demo test test-quick lab lint install

demo: $(INSTALLED)
	$(BIN)/evalkit run params/quickstart.yaml

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(PYTEST_ARGS)

test-quick: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile -m 'not slow' $(PYTEST_ARGS)

lab: $(INSTALLED)
	$(BIN)/jupyter lab notebooks/01_quantize.ipynb --ServerApp.root_dir=. $(LAB_ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "evalkit needs Python 3.11 or later. Name one: make PYTHON=python3.11"; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null || \
		{ echo "No C++ compiler. Run 'sudo apt install build-essential' (macOS: 'xcode-select --install')."; exit 1; }
	@echo "Installing into .venv. The first time, llama.cpp is compiled for this CPU: about 10 minutes on 2 cores."
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[$(EXTRAS)]'
	@touch $@
