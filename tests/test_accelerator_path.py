"""What can be checked of the accelerator path without one, and, marked gpu, with one."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import ppo_atari
from ppo_atari import Config, RunFailed, device
from ppo_atari.fast.graphs import accelerate
from support import SHORT, relative_error, words
from toys import LEARNS_CUES, cues

aten = torch.ops.aten
gpu = pytest.mark.gpu


class Traffic(TorchDispatchMode):
    """Counts what crosses between the host and the meta device. A read gets zeros."""

    def __init__(self):
        super().__init__()
        self.reads, self.uploads = 0, Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            self.reads += 1
            return 0.0
        if op in (aten._to_copy.default, aten.copy_.default):
            source = args[-1] if op is aten._to_copy.default else args[1]
            target = kwargs.get("device") or args[0].device
            if source.is_meta and target.type == "cpu":
                self.reads += 1
                return torch.zeros(source.shape, dtype=source.dtype)
            if not source.is_meta and target.type == "meta":
                self.uploads[source.dtype, kwargs.get("non_blocking", False)] += 1
        return op(*args, **kwargs)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("target_kl", "reads"), [(None, 1), (0.01, 1 + 3)])
def test_an_iteration_reads_the_device_once_a_step_and_once_more(
    trainee, precision, target_kl, reads
):
    made = trainee(on="meta", update_epochs=3, target_kl=target_kl, precision=precision)
    pools, steps = len(made.engine.pools), made.plan.num_steps
    with Traffic() as rollout:
        made.collect()
    assert (pools, rollout.reads) == (2, pools * steps)
    assert rollout.uploads == {(torch.uint8, True): pools * (steps + 1), (torch.float32, False): 1}
    with Traffic() as update:
        made.update()
    assert update.reads == reads
    assert update.uploads.total() == 2


def test_one_pool_emulates_while_the_network_chooses_for_the_other(trainee, monkeypatch):
    made, calls = trainee(on="meta", num_steps=2), []
    for number, pool in enumerate(made.engine.pools):
        for name in ("send", "receive"):

            def noted(*arguments, call=getattr(pool, name), label=f"{name}{number}"):  # noqa: B008
                calls.append(label)
                return call(*arguments)

            monkeypatch.setattr(pool, name, noted)
    with Traffic():
        made.collect()
    assert " ".join(calls) == "send0 send1 receive0 send0 receive1 send1 receive0 receive1"


@pytest.mark.parametrize(
    ("on", "switches"),
    [
        ("cpu", ["compile"]),
        pytest.param("cuda", ["compile"], marks=gpu),
        pytest.param("cuda", ["cudagraphs"], marks=gpu),
        pytest.param("cuda", ["compile", "cudagraphs"], marks=gpu),
    ],
)
def test_a_compiled_or_captured_engine_is_the_eager_one(trainee, on, switches):
    if on == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    with device.torch_settings(Config(), torch.device(on), 1):
        eager = trainee(cues(2), 1, on, device=on)
        random_state = torch.get_rng_state()
        made = trainee(cues(2), 1, on, device=on, **dict.fromkeys(switches, True))

        assert torch.equal(torch.get_rng_state(), random_state)
        assert made.engine.state()["optimizer_steps"] == 0
        for part in ("weights", "first_moments", "second_moments"):
            assert torch.equal(made.flat(part), eager.flat(part))

        with torch.compiler.set_stance("fail_on_recompile"):
            assert made.iterate() == pytest.approx(eager.iterate(), rel=0.01, abs=1e-4)
            assert relative_error(made.flat("first_moments"), eager.flat("first_moments")) < 0.01
            before = made.flat()
            made.iterate(2, learning_rate=0)
            assert torch.equal(made.flat(), before)
            made.iterate(3)
            assert not torch.equal(made.flat(), before)
            assert_actions_vary_and_stay(made)


@torch.no_grad()
def assert_actions_vary_and_stay(made):
    policy, frames = made.engine.rollout.policies[2], made.engine.rollout.frames[0]
    noises = torch.from_numpy(made.seeds.action_noise(9, 100, made.actions)).to(frames.device)
    kept, copies = [], []
    for noise in noises:
        kept.append(policy(frames, noise)[1])
        copies.append(kept[-1].tolist())
    assert {actions[0] for actions in copies} == {0, 1}
    assert [actions.tolist() for actions in kept] == copies


def test_a_compiled_step_that_differs_stops_the_run(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda step, **_: lambda x: (step(x)[0] * 1.1,))
    with pytest.raises(RunFailed, match="--compile changes the result of the policy"):
        accelerate("policy", lambda x: (x + 1,), [torch.ones(3)], [], Config(compile=True))


def test_cudagraphs_without_cuda_is_refused(refused):
    assert "--cudagraphs needs CUDA" in refused("train", *words(SHORT), "--cudagraphs")


@pytest.mark.parametrize(("precision", "expected"), [("fp32", "ieee"), ("tf32", "tf32")])
def test_fp32_turns_tf32_off(engine, precision, expected):
    seen, backends = set(), (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    ppo_atari.train(
        Config(**SHORT, engine=engine, precision=precision),
        envs=cues(2),
        on_iteration=lambda _: seen.update(backend.fp32_precision for backend in backends),
    )
    assert seen == {expected}


@gpu
def test_the_accelerator_gives_the_cpus_first_losses(engine):
    seen = []
    for name in ("cpu", None):
        flags = {"device": name, "engine": engine, "num_iterations": 1, "warmup_iterations": 0}
        result = ppo_atari.train(Config(**SHORT | flags), on_iteration=seen.append)
    assert result.resources["device"] != "cpu"
    assert seen[1].losses == pytest.approx(seen[0].losses, rel=0.01, abs=1e-3)


@gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16"])
def test_the_accelerator_learns_and_its_checkpoint_plays_on_a_cpu(engine, precision):
    flags = {"device": None, "engine": engine, "precision": precision, "checkpoint_every": 10}
    result = ppo_atari.train(Config(**LEARNS_CUES | flags), envs=cues())
    assert (
        ppo_atari.evaluate(result.output_dir / "checkpoint.pt", envs=cues(), device="cpu").mean > 9
    )
