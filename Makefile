PYTHON ?= python3
BIN := .venv/bin
# The models are too small to gain from a second thread, so two files run at a time.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
SPA_RL_TEST_DATA ?= ../shared/data
export SPA_RL_TEST_DATA
MICROMAMBA := $(shell command -v micromamba)
ifneq ($(MICROMAMBA),)
test-backends: export JAVA_HOME := $(CURDIR)/.venv/java/lib/jvm
endif

.PHONY: install taggers demo test lint test-install test-backends test-slow bench bench-quick environments

install: .venv/.installed
taggers: .venv/.taggers

demo: install
	$(BIN)/spa-rl run demo --out runs/demo

# Only the tests on real data need spaCy's models.
test: install $(if $(wildcard $(SPA_RL_TEST_DATA)/webshop-1k),taggers)
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-install: install
	$(PYTEST) --dist load tests/install

test-backends: .venv/.backends .venv/.java taggers
	$(PYTEST) tests/backends

test-slow: install
	$(PYTEST) tests/slow

bench: install
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(SPA_RL_TEST_DATA)/webshop-1k

bench-quick: install
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(SPA_RL_TEST_DATA)/webshop-1k --models tiny --repeats 1

# Needs uv. RL_train takes SPA's versions, so that what one writes the other reads.
RESOLVE := uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --python-platform x86_64-manylinux_2_31
environments:
	$(RESOLVE) pyproject.toml requirements/SPA.in --output-file requirements/SPA.txt
	$(RESOLVE) pyproject.toml --extra deepspeed --constraint requirements/SPA.txt --output-file requirements/RL_train.txt

# The pins go in before the package, whose open ranges would take the newest torch.
.venv/.installed: requirements/base.txt requirements/dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "spa-rl needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.backends: requirements/backends.txt .venv/.installed
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -r requirements/backends.txt
	touch $@

# spaCy's models are not pip packages. conda-forge has them, and so does spaCy's own downloader.
.venv/.taggers: | .venv/.installed
ifneq ($(MICROMAMBA),)
	rm -rf .venv/taggers
	micromamba create --yes --quiet --no-deps --prefix "$(CURDIR)/.venv/taggers" --channel conda-forge \
		spacy-model-en_core_web_sm=3.8.0 spacy-model-en_core_web_lg=3.8.0
	echo "$(CURDIR)/.venv/taggers" > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/taggers.pth"
else
	$(BIN)/python -m spacy download en_core_web_sm
	$(BIN)/python -m spacy download en_core_web_lg
endif
	touch $@

# pyserini needs Java 21. Without micromamba, point JAVA_HOME at your own.
.venv/.java: | .venv/.installed
ifneq ($(MICROMAMBA),)
	rm -rf .venv/java
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/java" --channel conda-forge openjdk=21
endif
	touch $@
