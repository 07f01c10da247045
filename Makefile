# Each target sets up what it needs. STACK=current|py313t|gil|py315 picks the Python and the libraries.
STACK ?= current
ARGS ?=
BENCHMARKS = startup overhead scaling contention service loading sharing models locks scopes pool checkpoint garbage explorer detector

# The stock side of each comparison imports triton, which turns the GIL on unless PYTHON_GIL=0.
SET_UP = python=$$(python3 tools/stack.py "$(STACK)") && \
	if $$python -VV | grep -q free-threading; then export PYTHON_GIL=0; fi &&

.PHONY: clients test test-cuda stress lint bench soak upstream versions architectures catalogue reference detection

test:
	@$(SET_UP) $$python -m pytest -q -n 2 $(ARGS)

test-cuda:
	@$(SET_UP) $$python tools/test_cuda.py $(ARGS)

stress:
	@$(SET_UP) $$python -m ftsafe stress $(ARGS)

clients:
	@python3 tools/clients.py $(ARGS)

lint:
	@tools/lint

bench:
	@$(SET_UP) for topic in $(or $(ARGS),$(BENCHMARKS)); do $$python benchmarks/$$topic.py || exit; done

soak upstream versions architectures catalogue reference detection:
	@$(SET_UP) $$python tools/$@.py $(ARGS)
