# The benchmark's targets. The Makefile at the root of the repository includes this one.

PYTHON ?= python3
TARGETS := $(PYTHON) "$(dir $(lastword $(MAKEFILE_LIST)))tools/targets.py"

# Through the environment and unexpanded, so that no shell reads the user's text.
export PPO_ATARI_ARGS := $(value ARGS)
unexport ARGS

define BENCHMARK_HELP
Benchmarks. Each installs and prepares first, if that is needed.
  make single     the default workload, with one process for each GPU
  make fixed      128 envs on any machine
  make resnet     a wide ResNet, which loads the GPU
  make impala     IMPALA, which learns while it plays
  make compiled   fixed, with torch.compile
  make gpus       one policy on all GPUs of this node
  make nodes      one policy on several nodes, through milabench
  make score      the time to a Breakout score of 6
  make pong       the time to a Pong score of 18
  make breakout   the time to a Breakout score of 94.683, as in Mila's contest
  make install    only install
  make prepare    only check that a run can work here

Settings
  ARGS="..."           flags for main.py
  MILABENCH=path       the milabench to use, or empty for none. Default: the one on PATH
  MILABENCH_BASE=dir   where environments and runs go. Default: base/
  PYTHON=python3.12    the Python for .venv
endef

.NOTPARALLEL:
.PHONY: help single install prepare fixed resnet impala compiled gpus nodes score pong breakout

help::
	@:$(info $(BENCHMARK_HELP))

single install prepare fixed resnet impala compiled gpus nodes score pong breakout:
	@exec $(TARGETS) $@
