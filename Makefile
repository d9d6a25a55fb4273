PYTHON ?= python3
BIN := .venv/bin
# The models are too small to gain from a second thread, so two files run at a time.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
SPA_RL_TEST_DATA ?= ../shared/data
export SPA_RL_TEST_DATA
MICROMAMBA := $(shell command -v micromamba)
ifneq ($(MICROMAMBA),)
test-backends test-slow: export JAVA_HOME := $(CURDIR)/.venv/java/lib/jvm
endif

.PHONY: docs install taggers demo rehearse test test-unit lint test-install test-backends test-floors test-slow bench bench-quick environments

install: .venv/.installed
taggers: .venv/.taggers

demo: install
	$(BIN)/spa-rl run demo --out runs/demo

rehearse: .venv/.deepspeed
	PATH="$(CURDIR)/$(BIN):$$PATH" SPA_CONDA=none bash scripts/rehearse.sh

# Only the tests on real data need spaCy's models. A third process uses the time in which the others wait.
test: install $(if $(wildcard $(SPA_RL_TEST_DATA)/webshop-1k),taggers)
	$(PYTEST) --numprocesses 3 -m "not slow"

test-unit: install
	$(PYTEST) -m "not slow and not integration"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: install .venv/.docs
	$(BIN)/python scripts/settings_reference.py
	NO_MKDOCS_2_WARNING=1 .venv/docs/bin/mkdocs build --strict

test-install: install
	$(PYTEST) -m "not slow" tests/install

test-backends: .venv/.clients .venv/.backends .venv/.java taggers
	$(PYTEST) -m "not slow" tests/backends

# .venv's newer libraries bring pytest plugins that the older ones lack.
test-floors: install .venv/.floors
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 OMP_NUM_THREADS=1 .venv/floors/bin/python -m pytest -p xdist.plugin \
		--numprocesses 2 --dist loadfile --no-loadscope-reorder \
		tests/pipeline/test_pipeline.py::test_smoke_runs_every_stage_and_closes_with_the_comparison \
		tests/models/test_packing.py tests/models/test_lean_layers.py tests/data/test_tokens.py tests/rollout/test_rollouts.py \
		tests/rollout/test_remote.py \
		"tests/models/test_families.py::test_sampling_over_several_turns_is_transformers[qwen3-next]" \
		"tests/models/test_families.py::test_the_model_is_accepted_and_its_path_is_said[qwen3.5 with vision]"

test-slow: .venv/.clients .venv/.more-clients .venv/.backends .venv/.java taggers test-floors
	$(PYTEST) -m slow tests tests/backends tests/install

bench: install
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(SPA_RL_TEST_DATA)/webshop-1k

bench-quick: install
	PYTHONPATH=benchmarks $(BIN)/python -m speed $(SPA_RL_TEST_DATA)/webshop-1k --models tiny --repeats 1

# Needs uv. RL_train takes SPA's versions, so that what one writes the other reads.
RESOLVE := uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --python-platform x86_64-manylinux_2_31
environments:
	$(RESOLVE) pyproject.toml requirements/SPA.in requirements/vllm-cuda13.in -o requirements/SPA.txt
	$(RESOLVE) pyproject.toml --extra deepspeed -c requirements/SPA.txt -o requirements/RL_train.txt
	$(RESOLVE) pyproject.toml requirements/SPA.in requirements/vllm-cuda12.in -o requirements/SPA-cuda12.txt
	$(RESOLVE) pyproject.toml --extra deepspeed -c requirements/SPA-cuda12.txt -o requirements/RL_train-cuda12.txt

# The pins go in before the package, whose open ranges would take the newest torch.
.venv/.installed: requirements/base.txt requirements/dev.txt pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "spa-rl needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.deepspeed: requirements/backends.txt .venv/.installed
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet --constraint requirements/backends.txt deepspeed
	touch $@

.venv/.backends: requirements/backends.txt .venv/.installed
	DS_BUILD_OPS=0 $(BIN)/pip install --quiet -r requirements/backends.txt
	# Its server needs nothing more. The rest of it wants gradio, and an older fastmcp than the trackers'.
	$(BIN)/pip install --quiet --no-deps openenv==0.10.0
	touch $@

# Agents' libraries get environments of their own, as users' agents have. Their pins conflict with ours.
.venv/.clients .venv/.more-clients .venv/.docs: .venv/.%: requirements/%.txt | .venv/.installed
	$(PYTHON) -m venv --clear .venv/$*
	.venv/$*/bin/pip install --quiet -r $<
	touch $@

# $(call floors,a|b) gives a==1 b==2, from pyproject.toml's a>=1 and b>=2.
floors = $(shell sed -nE 's/^ +"($(1))>=([0-9.]+).*/\1==\2/p' pyproject.toml)
PYTHON_NAME = $(shell $(PYTHON) -c 'import sys; print("python%d.%d" % sys.version_info[:2])')

# Only the old libraries are installed, and .venv supplies the rest. conda-forge has a torch without CUDA's gigabytes.
.venv/.floors: pyproject.toml
	$(if $(MICROMAMBA),,$(error test-floors needs micromamba))
	rm -rf .venv/floors
	micromamba create --yes --quiet --prefix "$(CURDIR)/.venv/floors" --channel conda-forge \
		$(subst python,python=,$(PYTHON_NAME)) pip "py$(call floors,torch)=cpu_generic*"
	.venv/floors/bin/python -m pip install --quiet --no-deps \
		$(call floors,accelerate|datasets|huggingface-hub|peft|safetensors|tokenizers|transformers|trl)
	echo 'import site; site.addsitedir("$(CURDIR)/.venv/lib/$(PYTHON_NAME)/site-packages")' \
		> .venv/floors/lib/$(PYTHON_NAME)/site-packages/venv.pth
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
