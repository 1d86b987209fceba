# Each target but gpu-check makes its own virtual environment and installs what it needs.
PYTHON ?= python3
VENV ?= .venv
# pip's arguments for torch, such as "torch==2.13.0" or "torch --index-url URL".
TORCH ?= torch
# pytest processes.
JOBS ?= 2

RUN := $(VENV)/bin/python
# The processes fill the cores, and threads that wait for one another would spin.
PYTEST := OMP_NUM_THREADS=1 $(RUN) -m pytest -q -n $(JOBS) --dist worksteal --max-worker-restart 0
OLD_TRITON := $(VENV)/triton-3.6
ON_OLD_TRITON := $(if $(LATTICE_TEST_FULL),,tests/kernels/compiled)
# The peers need a torch that torchaudio was built for, so they get an environment of their own.
BENCH_VENV ?= .venv-bench

.PHONY: demo test test-slow test-full reference lint bench kernel-report gpu-check FORCE

# ARGS go to the speech recipe, unless they name OpenFst files.
ifeq ($(filter-out -%,$(firstword $(ARGS)))$(filter --frames% --acceptor --no-acceptor,$(ARGS)),)
demo: $(VENV)/recipe.done
	$(RUN) examples/lfmmi/run.py $(ARGS)
else
demo: $(VENV)/base.done
	$(RUN) examples/demo.py $(ARGS)
endif

test: $(VENV)/test.done
	$(PYTEST) -m "not slow"

# Compiling for a GPU and interpreting cannot share a process. Without a GPU, the compiled kernels
# run on the emulator. LATTICE_TEST_FULL puts every test through the interpreter too.
test-slow: $(VENV)/test.done
	$(PYTEST) -m "slow$(if $(LATTICE_TEST_FULL),, and not on_triton)"
	if [ -d $(OLD_TRITON) ]; then \
		TRITON_INTERPRET=0 $(PYTEST) -m on_triton && \
		TRITON_INTERPRET=0 PYTHONPATH=$(OLD_TRITON) $(PYTEST) -m on_triton $(ON_OLD_TRITON) && \
		PYTHONPATH=$(OLD_TRITON) $(PYTEST) tests/losses/test_contract.py -k "triton and unnormalised"; \
	fi

test-full:
	$(MAKE) test test-slow LATTICE_TEST_FULL=1

reference: $(VENV)/test.done
	$(RUN) -m tests.project.reference

lint: $(VENV)/test.done
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy --strict lattice
	$(RUN) -m mypy --strict examples benchmarks

bench:
	$(MAKE) $(BENCH_VENV)/recipe.done VENV=$(BENCH_VENV) TORCH="torch torchaudio"
	$(BENCH_VENV)/bin/python -m benchmarks.cpu $(ARGS)

kernel-report: $(VENV)/test.done
	PYTHONPATH=$(OLD_TRITON) $(RUN) -m benchmarks.kernel_report

gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(ARGS)

# This file changes, and so causes an install, only when TORCH is given and differs from before.
$(VENV)/torch.txt: FORCE
	@test -x $(RUN) || $(PYTHON) -m venv $(VENV)
	@test -f $@ -a "$(origin TORCH)" = file || echo "$(TORCH)" | cmp -s - $@ || echo "$(TORCH)" > $@

$(VENV)/base.done: $(VENV)/torch.txt pyproject.toml
	$(RUN) -m pip install --quiet $$(cat $<)
	$(RUN) -m pip install --quiet --editable .
	touch $@

$(VENV)/recipe.done: $(VENV)/base.done
	$(RUN) -m pip install --quiet --editable ".[recipe]"
	touch $@

# Triton exists only for Linux. pip leaves the one that came with torch as it is.
$(VENV)/test.done: $(VENV)/base.done
	$(RUN) -m pip install --quiet --editable ".[test]"
	if [ "$$(uname)" = Linux ]; then \
		$(RUN) -m pip install --quiet triton && \
		$(RUN) -m pip install --quiet --upgrade --no-deps --target $(OLD_TRITON) triton==3.6.0; \
	fi
	touch $@
