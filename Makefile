# Each target sets up what it needs, with only Python 3.11+ and make.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --constraint constraints.txt
# A file's tests share batches, so they stay in one process. conftest.py orders the files.
PYTEST := -m pytest -q -n auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
# The fast tier: a part of each layer that compiles little.
FAST_TESTS := tests/registry tests/loops/test_rollout.py tests/render tests/cli \
	tests/vector/test_mixed.py tests/vector/test_take.py tests/wrappers/test_protocol.py \
	tests/wrappers/test_observations.py tests/her/test_goal_functions.py \
	tests/adapters/host/test_host_bridge.py tests/adapters/gym/test_old_api.py \
	tests/adapters/atari/test_from_ale_lives.py tests/adapters/datasets/test_to_minari.py \
	tests/core tests/numerics

.PHONY: demo check test test-slow test-robotics test-suites test-newest lint launches bench bench-gpu docs clean

demo: .venv/.demo
	$(BIN)/python examples/ppo.py

check: lint
	$(BIN)/python $(PYTEST) --old-emitters $(FAST_TESTS)

test: .venv/.dev
	$(BIN)/python $(PYTEST) --only optimized
	$(BIN)/python $(PYTEST) --only unoptimized --old-emitters

test-slow: .venv/.slow
	$(BIN)/python $(PYTEST) -m slow --only optimized
	$(BIN)/python $(PYTEST) -m slow --only unoptimized --old-emitters
	$(BIN)/python -m pytest -q -m '' --optimize tests/vector/native/test_native.py

# Fetch needs an older MuJoCo than the mujoco/ ids do.
test-robotics: .venv-robotics/.installed
	.venv-robotics/bin/python $(PYTEST) --old-emitters -m robotics tests/her/test_audit.py \
		tests/her/test_host_goals.py tests/adapters/gym/test_pixels.py \
		tests/adapters/mujoco/test_old_mujoco.py

# The other JAX suites compile slowly and have pins of their own. Each process takes some GB.
SUITE_TESTS := .venv-suites/bin/python -m pytest -q -n 2 --dist worksteal -m suites
SWEEP := tests/adapters/suites/test_sweep.py
test-suites: .venv-suites/.installed
	$(SUITE_TESTS) tests/adapters/suites tests/test_docs.py --ignore $(SWEEP)
	$(SUITE_TESTS) --old-emitters $(SWEEP)
	.venv-suites/bin/python $(PYTEST) --old-emitters tests/adapters/mujoco  # On MuJoCo 3.17.

# The core on the newest JAX, which needs a newer Python than 3.11.
NEWER_PYTHON ?= python3.12
test-newest:
	$(NEWER_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade jax mpe2 -e '.[atari,cuda,pettingzoo,render,test]'
	.venv-newest/bin/python $(PYTEST) \
		tests/contract tests/core tests/envs tests/fused tests/loops tests/numerics tests/render \
		tests/vector tests/wrappers

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.dev
	-$(BIN)/python $(PIP_INSTALL) -r requirements/peers.txt
	-$(MAKE) .venv-suites/.installed
	$(BIN)/python benchmarks/run_all.py

# To use a Python that has jaxenvs[atari,cuda,mujoco], JAX for CUDA, gymnax, MJX and psutil, set GPU_PYTHON.
GPU_PYTHON ?= .venv-gpu/bin/python
bench-gpu: $(if $(findstring .venv-gpu,$(GPU_PYTHON)),.venv-gpu/.installed)
	$(GPU_PYTHON) benchmarks/run_all.py --gpu

# Compiles for an H100 with no GPU. `make launches FLAGS=--examples` also compiles each example.
launches: .venv-launches/.installed
	.venv-launches/bin/python benchmarks/launches.py $(FLAGS)

docs: .venv/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict
	$(BIN)/python -m pytest -q tests/site_checks.py

clean:
	rm -rf .venv .venv-robotics .venv-suites .venv-newest .venv-gpu .venv-launches build dist results site

.venv/pyvenv.cfg .venv-robotics/pyvenv.cfg .venv-suites/pyvenv.cfg .venv-gpu/pyvenv.cfg .venv-launches/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxenvs needs Python 3.11 or newer: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)

.venv/.demo: pyproject.toml | .venv/pyvenv.cfg
	@echo "Installing JAX and jaxenvs into .venv, which takes a minute or two."
	$(BIN)/python $(PIP_INSTALL) -e '.[examples]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt requirements/test.txt requirements/no-deps.txt | .venv/pyvenv.cfg
	@echo "Installing jaxenvs and all its extras into .venv, which takes several minutes."
	$(BIN)/python $(PIP_INSTALL) -e '.[dev]' -r requirements/test.txt
	$(BIN)/python $(PIP_INSTALL) --no-deps -r requirements/no-deps.txt
	touch $@ .venv/.demo

.venv/.slow: requirements/slow.txt requirements/slow-no-deps.txt .venv/.dev
	$(BIN)/python $(PIP_INSTALL) -r requirements/slow.txt
	$(BIN)/python $(PIP_INSTALL) --no-deps -r requirements/slow-no-deps.txt
	touch $@

.venv-robotics/.installed: pyproject.toml | .venv-robotics/pyvenv.cfg
	.venv-robotics/bin/python $(PIP_INSTALL) -e '.[robotics,test]'
	touch $@

.venv-suites/.installed: pyproject.toml requirements/suites.txt requirements/suites-no-deps.txt requirements/no-deps.txt | .venv-suites/pyvenv.cfg
	.venv-suites/bin/python $(PIP_INSTALL) -e '.[minari,mujoco,test]' -r requirements/suites.txt
	.venv-suites/bin/python $(PIP_INSTALL) --no-deps -r requirements/suites-no-deps.txt
	touch $@

.venv-gpu/.installed: pyproject.toml requirements/no-deps.txt | .venv-gpu/pyvenv.cfg
	.venv-gpu/bin/python $(PIP_INSTALL) -e '.[atari,cuda,examples,mujoco]' 'jax[cuda13]' mujoco-mjx -r requirements/test.txt
	.venv-gpu/bin/python $(PIP_INSTALL) --no-deps -r requirements/no-deps.txt
	touch $@

.venv-launches/.installed: pyproject.toml requirements/launches.txt requirements/launches-no-deps.txt requirements/no-deps.txt | .venv-launches/pyvenv.cfg
	.venv-launches/bin/python $(PIP_INSTALL) -e '.[atari,cuda,examples,minari,mujoco,render]' -r requirements/launches.txt
	.venv-launches/bin/python $(PIP_INSTALL) --no-deps -r requirements/launches-no-deps.txt
	touch $@
