# Runs each test file in a sandbox of its own, and merges the results.
#
#   make -j8 -f examples/test-fanout/Makefile TAG=py311 SRC=~/project

FORKD_ROOT ?= /forkd
TAG ?= $(error set TAG to a snapshot)
SRC ?= .
TESTS ?= $(sort $(wildcard $(SRC)/tests/test_*))
RUNNER ?= python3 -m pytest
OUT ?= results

RESULTS = $(patsubst %,$(OUT)/%.result,$(notdir $(TESTS)))

.PHONY: test always
.DELETE_ON_ERROR:

test: $(RESULTS)
	@cat $(or $^,$(error there are no tests in $(SRC)/tests))
	@! grep -q '^FAIL' $^

# Packed once, however many sandboxes unpack it.
$(OUT)/source.tar: always
	@mkdir -p $(OUT)
	@tar -C $(SRC) --exclude=./.git --exclude=./$(OUT) -cf $@ .

# A snapshot's `run` forks a child, runs the command in it and removes it, even after Ctrl-C.
$(OUT)/%.result: $(OUT)/source.tar
	@if $(FORKD_ROOT)/$(TAG)/run -ec 'mkdir /tmp/src; cd /tmp/src; tar xf -; $(RUNNER) tests/$*' \
		<$< >$(OUT)/$*.log 2>&1; \
	then echo 'PASS $*'; \
	else echo 'FAIL $*'; sed 's/^/    /' $(OUT)/$*.log; \
	fi >$@
