"""Time whole training steps of a preset beside a plain baseline, on random weights and with no dataset.

python experiments/bench.py --model tiny

plain   eager mode, unfused Adam, the encoder on context and queries and the autoencoder on targets at every step
cached  the same, but given our cache of features and latents
ours    the step of train.py
All three run the set learner once a set, in the same --precision.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

if "--sampling-only" not in sys.argv:  # train.py sets this, and sample.py does not
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import pieces
from experiments.timing import BENCHED, euler_step, in_turns, peak_gb, random_batch, random_frozen, seconds
from model import VICIS, Batch
from nanovicis.checkpoint import make_model
from nanovicis.flags import at_least, flags, path
from nanovicis.machine import Compute, Machine, pick_compute, synchronize, usual_machine
from nanovicis.meter import peak_flops, plain_product, set_flops
from nanovicis.optim import Muon
from nanovicis.outputs import refuse_overwriting, save_json
from nanovicis.parallel import Objective, make_objective
from nanovicis.presets import Config
from nanovicis.runtime import run_script
from nanovicis.setting import among
from train import make_optimizers, train_step

PAPER_SETS, PAPER_PAIRS = 74_000 * 80, 30  # the paper's schedule
CPU = Compute(torch.device("cpu"))


class Plain(Objective):
    """The objective with no cache."""

    def forward(self, batch: Batch) -> Tensor:
        frozen = self.frozen
        query = frozen.features(batch["query"].flatten(0, 1)).unflatten(0, batch["t"].shape)
        targets = batch["target"].flatten(0, 1)
        latents = (
            frozen.autoencoder.encode(frozen.features(targets).cpu()) if frozen.retrieves else frozen.latents(targets)
        )
        target = latents.reshape(batch["noise"].shape).to(batch["noise"])
        context = frozen.tokens(batch["context"])
        with frozen.compute.autocast(frozen.config.width):
            return self.model.loss({**batch, "context": context, "query": query, "target": target})


@contextmanager
def shapes_only() -> Iterator[None]:
    """Tensors have shapes and no data. Modules of such tensors cannot be moved, and need not be."""
    with FakeTensorMode(), mock.patch.object(nn.Module, "to", lambda module, _: module):
        yield


def counted_flops(config: Config, size: int) -> float:
    with shapes_only():
        batch = random_batch(config, 1, size, cached=True)
        return config.sets * set_flops(make_model(VICIS, config), random_frozen(config, CPU), batch)


def muon_flops(config: Config) -> float:
    with shapes_only(), FlopCounterMode(display=False) as counter:
        model = make_model(VICIS, config)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for optimizer in make_optimizers(model, config):
            if isinstance(optimizer, Muon):
                optimizer.step()
    return counter.get_total_flops()


def count(config: Config, machine: Machine, size: int) -> dict[str, float]:
    kept = {}

    def keep(x: Tensor) -> Tensor:
        kept[id(x.untyped_storage())] = x.untyped_storage()
        return x

    with shapes_only(), torch.autograd.graph.saved_tensors_hooks(keep, keep):
        frozen = random_frozen(config, replace(CPU, precision="bf16"))
        model = make_model(VICIS, config)
        objective = make_objective(model, frozen, replace(machine, compile=False))
        objective(random_batch(config, machine.micro_sets, size, cached=True))
    parameters, encoder = (sum(p.numel() for p in network.parameters()) for network in (model, frozen.encoder))
    return {
        "million_parameters": parameters / 1e6,
        "gflop_a_step": counted_flops(config, size) / 1e9,
        "gflop_of_muon": muon_flops(config) / 1e9,
        # fp32 weights, gradients and Adam's two moments; the encoder; what an eager bf16 step keeps for its backward
        "estimated_gpu_gb": (16 * parameters + 4 * encoder + sum(storage.nbytes() for storage in kept.values())) / 1e9,
    }


def time_sampling(config: Config, compute: Compute, budget: float) -> dict[str, float]:
    """One picture's flow, extrapolated from one Euler step with guidance, beside a plain matrix product."""
    step, flops = euler_step(config, compute)
    product, product_flops = plain_product(compute.device, compute.dtype(config.width))
    taken, product_seconds = in_turns([step, product], compute.device, budget)
    product_rate = product_flops / product_seconds
    return {
        "seconds_to_sample_a_latent": taken * config.flow_steps,
        "median_product_gflops": product_rate / 1e9,
        "sampling_share_of_that_rate": flops / taken / product_rate,
    }


def time_training(
    config: Config, machine: Machine, compute: Compute, size: int, budget: float, busy: bool = False
) -> dict[str, float]:
    device = compute.device
    model = make_model(VICIS, config).to(device)
    frozen = random_frozen(config, compute)

    def stepper(objective: nn.Module, optimizers: list[Any], cached: bool) -> Callable[[], object]:
        batch = random_batch(config, config.sets, size, cached)
        return lambda: train_step(objective, optimizers, pieces(batch, config.sets, machine.micro_sets, device), 1.0)

    def plain_adam() -> list[Any]:
        return [torch.optim.Adam(model.parameters(), config.lr, betas=(0.9, 0.99), fused=False)]

    peak = peak_flops(device, compute.dtype(config.width))
    optimizers = make_optimizers(model, config)
    step = stepper(make_objective(model, frozen, machine), optimizers, cached=True)
    start = time.perf_counter()
    step()
    figures = {"seconds_of_the_first_step": time.perf_counter() - start}  # with compiling, if any
    ours = seconds(step, device, budget)
    memory = peak_gb(device)
    if busy:
        return figures | {"steps_a_second": 1 / ours} | beside_a_busy_core(step, device, budget)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    figures["seconds_of_the_optimisers"] = seconds(lambda: [o.step() for o in optimizers], device, budget / 5)
    model.zero_grad()
    del step
    optimizers.clear()
    with torch.compiler.set_stance("force_eager"):
        cached = seconds(stepper(Objective(model, frozen), plain_adam(), cached=True), device, budget)
        plain = seconds(stepper(Plain(model, frozen), plain_adam(), cached=False), device, budget)
    flops = counted_flops(config, size)
    paper_flops = PAPER_SETS * counted_flops(replace(config, sets=1, pairs=PAPER_PAIRS), 4)
    return figures | {
        "seconds_plain": plain,
        "seconds_cached": cached,
        "seconds_ours": ours,
        "gain_from_caching": plain / cached,
        "gain_from_tuning": cached / ours,
        "speedup": plain / ours,
        "pairs_a_second": config.sets * config.pairs / ours,
        "device_peak_gflops": peak / 1e9,
        "utilisation": flops / ours / peak,
        "peak_memory_gb": memory,
        "device_hours_for_the_papers_schedule": paper_flops / (flops / ours) / 3600,
    }


def beside_a_busy_core(step: Callable[[], object], device: torch.device, budget: float) -> dict[str, float]:
    """Steps a second while another process spins: with train.py's threads, and with one."""

    def rate() -> float:
        start = time.perf_counter()
        steps = 0
        while time.perf_counter() - start < budget:
            step()
            steps += 1
        synchronize(device)
        return steps / (time.perf_counter() - start)

    spin = f"import time\nend = time.time() + {3 * budget}\nwhile time.time() < end: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as other:
        figures = {"beside_a_busy_core": rate()}
        torch.set_num_threads(1)
        figures["beside_it_on_one_thread"] = rate()
        other.kill()
    return figures


def main() -> None:
    parser = flags(__doc__, Machine)
    add = parser.add_argument
    add("--model", choices=list(BENCHED), default="tiny", help="a preset, or the authors' model")
    add("--sets", type=at_least(1), help="sets a step; by default what the preset puts on a device at once")
    add("--pairs", type=at_least(1), help="pairs a set; by default the preset's")
    add("--depth", type=at_least(1), help="blocks of the set learner and of the generator; by default the preset's")
    add("--set-size", type=at_least(2), default=4, help="images in a set")
    add("--seconds", type=at_least(1), default=10, help="the least time for which each variant is timed")
    add("--count-only", action="store_true", help="count parameters, FLOPs and memory, and run nothing")
    add("--sampling-only", action="store_true", help="time sampling alone, with the threads of sample.py")
    add("--busy", action="store_true", help="in place of the baselines, time our step beside a process that spins")
    add("--json", type=path, help="also save the figures here")
    args = parser.parse_args()
    refuse_overwriting(args.json)
    config = BENCHED[args.model]
    machine = replace(usual_machine(args.model), **among(vars(args), Machine))
    sets = args.sets or machine.micro_sets or config.sets
    machine = replace(machine, micro_sets=min(machine.micro_sets or sets, sets))
    config = replace(config, sets=sets, pairs=args.pairs or config.pairs)
    config = replace(config, depth=args.depth or config.depth, set_depth=args.depth or config.set_depth)
    compute = pick_compute(machine, machine.use_gpu)

    torch.set_num_threads(machine.threads or torch.get_num_threads())
    device = compute.device
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, {torch.get_num_threads()} threads"
    )
    name += f", {compute.dtype(config.width)}"
    print(f"Preset {args.model}: {config.sets} sets of {args.set_size} x {config.pairs} pairs, on {name}", flush=True)
    figures = count(config, machine, args.set_size)
    if not args.count_only:
        figures |= time_sampling(config, compute, args.seconds)
    if not args.count_only and not args.sampling_only:
        figures |= time_training(config, machine, compute, args.set_size, args.seconds, args.busy)
    for key, value in figures.items():
        print(f"  {key.replace('_', ' '):40}{value:12.4g}")
    if args.json:
        save_json({"model": args.model, "device": name, **figures}, args.json)


if __name__ == "__main__":
    run_script(main, "lower --sets, --pairs or --micro-sets, or add --recompute")
