PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin
EMULATOR := ../shared/cupy-on-host
# A few tests take a minute, so an idle worker takes over the other's queue.
PYTEST := -m pytest -n 2 --dist worksteal
NBVAL := -m pytest --nbval-lax --nbval-current-env --nbval-cell-timeout=300

.PHONY: lab test lint test-suites test-cpu test-notebooks test-gpu test-models test-oldest bench bench-scale

lab: .venv/.installed
	$(BIN)/jupyter lab --allow-root --LabApp.default_url=/lab/tree/notebooks/quickstart.ipynb $(LAB_OPTIONS)

test: lint test-suites

test-suites: test-cpu
	$(MAKE) --jobs 2 --output-sync test-notebooks test-gpu

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# The notebooks reuse the models that the tests have just converted.
test-cpu test-notebooks: export EXPLORER_CACHE := $(CURDIR)/.venv/conversions

test-cpu: .venv/.installed-dev
	rm -rf .venv/conversions
	$(BIN)/python $(PYTEST) tests

# The language model's notebook takes minutes, so it is among `test-models`.
test-notebooks: .venv/.installed-dev
	@if $(BIN)/python -c 'import importlib.util as u; exit(not u.find_spec("torch"))'; then \
		$(BIN)/python $(NBVAL) notebooks --ignore notebooks/language.ipynb; \
	else \
		echo 'notebooks/t5.ipynb skipped: run `make .venv/.installed-torch` for the torch extra.'; \
		test -z "$$CI" && $(BIN)/python $(NBVAL) notebooks \
			--ignore notebooks/t5.ipynb --ignore notebooks/language.ipynb; \
	fi

# The tests that take a device, on a real GPU if one answers, and else under emulation.
test-gpu: .venv/.installed-dev
	@if $(BIN)/python -c 'from explorer.devices import select_device as s; exit(s("auto").name != "gpu")'; then \
		$(BIN)/python $(PYTEST) --device gpu tests; \
	elif $(BIN)/python -c 'import cupy_on_host' 2>/dev/null; then \
		$(BIN)/python -m cupy_on_host --nvrtc $(PYTEST) --device gpu tests \
			-W error::cupy_on_host.UndefinedBehaviorWarning; \
	else \
		echo "GPU tests skipped: no GPU answers, and cupy-on-host is not installed."; \
		test -z "$$CI"; \
	fi

test-models: .venv/.installed-torch
	$(BIN)/python -m pytest -m slow tests
	$(BIN)/python $(NBVAL) notebooks/language.ipynb

# Left out are the tests whose judges, onnx.reference and ONNX Runtime, fail in these versions, and
# those of the page's layout, of its forms and of packaging, which these versions have no part in.
# Those that need PyTorch skip, even in CI.
# Two versions of numba would overwrite each other's cache.
test-oldest: export NUMBA_CACHE_DIR := $(CURDIR)/.venv-oldest/numba
test-oldest: .venv-oldest
	CI= .venv-oldest/bin/python $(PYTEST) --disable-warnings tests/app tests/blocks tests/engine tests/files \
		--ignore tests/engine/test_conformance.py \
		--ignore tests/files/test_other_tools.py --ignore tests/files/test_runtime_operators.py \
		--ignore tests/app/test_browser_focus.py --ignore tests/app/test_browser_layout.py \
		--ignore tests/app/test_browser_refine.py --ignore tests/app/test_browser_target.py \
		--ignore tests/app/test_browser_work.py \
		-k 'not unusual_recurrent_layers and not wheel_opens'

bench: .venv/.installed-torch
	$(BIN)/python benchmarks/speed.py $(BENCH_OPTIONS)

bench-scale: .venv/.installed-torch
	$(BIN)/python benchmarks/scale.py $(BENCH_OPTIONS)

.venv/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	touch $@

# Each of these three includes those before it.
.venv/.installed: pyproject.toml | .venv/.created
	$(BIN)/pip install --quiet --editable '.[lab]'
	touch $@

.venv/.installed-dev: pyproject.toml | .venv/.created
	$(BIN)/pip install --quiet --editable '.[lab,dev]'
	touch .venv/.installed $@

# sentence-transformers and compressed-tensors are among the tests' judges.
.venv/.installed-torch: pyproject.toml | .venv/.created
	$(BIN)/pip install --quiet --editable '.[lab,dev,torch]' $(TORCH) \
		sentence-transformers compressed-tensors loguru
	touch .venv/.installed .venv/.installed-dev $@

.venv/.installed-emulator: .venv/.installed-dev
	$(BIN)/pip install --quiet $(EMULATOR)
	touch $@

# It has the versions that Colab and Kaggle pin. JupyterLab shows ipywidgets 7 with jupyterlab_widgets 1.
.venv-oldest: pyproject.toml
	rm -rf $@
	$(PYTHON) -m venv $@
	$(PYTHON) scripts/oldest.py > $@/constraints.txt
	$@/bin/pip install --quiet --no-compile --constraint $@/constraints.txt --editable '.[dev]' \
		'jupyterlab<4.6' 'jupyterlab_widgets<2' || { rm -r $@; false; }

# llama.cpp, which judges the GGUF files.
.venv-llama:
	micromamba create --quiet --yes --prefix $(CURDIR)/$@ --channel conda-forge 'llama.cpp=9222=cpu*' \
		|| { rm -rf $@; false; }

# Real MXNet, which judges the exports. It needs an old NumPy, and so Python 3.11.
.venv-mxnet:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet mxnet==1.9.1 numpy==1.23.5 || { rm -r $@; false; }
