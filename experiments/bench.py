"""Time whole training steps of a preset beside a plain baseline, on random weights and with no dataset.

python experiments/bench.py --model tiny

plain   eager mode, unfused Adam, the encoder on context and queries and the autoencoder on targets at every step
cached  the same, but given our cache of features and latents
ours    the step of train.py
All three run the set learner once a set, and use bf16 on a GPU that has it.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

if "--sampling-only" not in sys.argv:  # train.py sets this, and sample.py does not
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import Frozen
from model import PRESETS, VICIS, Batch, Config, ViT, flow_sample
from nanovicis import released
from nanovicis.checkpoint import make_model
from nanovicis.flags import at_least, flags, should_compile
from nanovicis.meter import peak_flops, plain_product, set_flops
from nanovicis.networks import Network
from nanovicis.outputs import refuse_overwriting, save_json
from nanovicis.pretrained import DINOv2, vae_half
from nanovicis.runtime import autocast, pick_device, run, synchronize
from train import make_objective, make_optimizers, pieces, train_step

PAPER_SETS, PAPER_PAIRS = 74_000 * 80, 30  # the paper's schedule
TURNS = 9  # how often sampling and the plain product are each timed
BENCHED = PRESETS | {"released": replace(released.CONFIG, encoder_size=224)}


class RandomDINOv2(DINOv2):
    def __init__(self, config: Config):
        size, width = config.encoder_size, config.feature_dim
        super().__init__(ViT(size, 14, width, 24 if width >= 1024 else 12, width // 64, 4, 1e-6), size)


class RandomVAE(Network):
    def __init__(self, config: Config):
        super().__init__(config.image_size, config.latent_shape)
        self.encoder = nn.Sequential(*vae_half("encoder", [128, 256, 512, 512], 2).values())

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images / 255)[:, :4]

    decode = None


def random_frozen(config: Config, device: torch.device) -> Frozen:
    """Frozen networks of the published shapes, with random weights, so that nothing is downloaded."""
    with (
        mock.patch("data.DINOv2.load", lambda *_: RandomDINOv2(config)),
        mock.patch("data.VAE", lambda *_: RandomVAE(config)),
    ):
        stand_ins: Any = {"encoder": "random", "autoencoder": "random"} if config.encoder == "released" else {}
        return Frozen(replace(config, **stand_ins), device, {})


class Plain(nn.Module):
    """The objective with no cache."""

    def __init__(self, model: VICIS, frozen: Frozen):
        super().__init__()
        self.model, self.frozen = model, frozen

    def forward(self, batch: Batch) -> Tensor:
        frozen, targets = self.frozen, batch["target"].flatten(0, 1)
        query = frozen.features(batch["query"].flatten(0, 1)).unflatten(0, batch["t"].shape)
        latents = frozen.autoencoder.encode(frozen.features(targets).cpu() if frozen.retrieves else targets)
        target = latents.reshape(batch["noise"].shape).to(batch["noise"])
        return self.model.loss({**batch, "context": frozen.tokens(batch["context"]), "query": query, "target": target})


def random_batch(config: Config, sets: int, size: int, cached: bool) -> Batch:
    def pictures(count: int, side: int) -> Tensor:
        return torch.randint(256, (sets, count, 3, side, side), dtype=torch.uint8)

    pairs, side, width = (sets, config.pairs), config.encoder_size, config.feature_dim
    target_side = side if config.autoencoder == "pca" else config.image_size
    noise, tokens = torch.randn(*pairs, *config.latent_shape), (side // 14) ** 2 if config.patch_tokens else 1
    has_tokens = cached and (config.cache_patches or not config.patch_tokens)
    return {
        "context": torch.randn(sets, size, tokens, width) if has_tokens else pictures(size, side),
        "query": torch.randn(*pairs, width) if cached else pictures(config.pairs, side),
        "target": torch.randn_like(noise) if cached else pictures(config.pairs, target_side),
        "noise": noise,
        "t": torch.rand(pairs),
        "keep": torch.rand(pairs) > 0.1,
    }


@contextmanager
def shapes_only() -> Iterator[None]:
    """Tensors have shapes and no data. Modules of such tensors cannot be moved, and need not be."""
    with FakeTensorMode(), mock.patch.object(nn.Module, "to", lambda module, _: module):
        yield


def counted_flops(config: Config, size: int) -> float:
    with shapes_only():
        frozen = random_frozen(config, torch.device("cpu"))
        return config.sets * set_flops(
            make_model(VICIS, config, {}), frozen, random_batch(config, 1, size, cached=True)
        )


def count(config: Config, size: int, recompute: bool) -> dict[str, float]:
    kept = {}

    def keep(x: Tensor) -> Tensor:
        kept[id(x.untyped_storage())] = x.untyped_storage()
        return x

    with shapes_only(), torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, keep):
        frozen, model = random_frozen(config, torch.device("cpu")), make_model(VICIS, config, {})
        make_objective(model, frozen, False, recompute)(random_batch(config, config.micro_sets, size, cached=True))
    parameters, encoder = (sum(p.numel() for p in network.parameters()) for network in (model, frozen.encoder))
    return {
        "million_parameters": parameters / 1e6,
        "gflop_a_step": counted_flops(config, size) / 1e9,
        # fp32 weights, gradients and Adam's two moments; the encoder; what an eager bf16 step keeps for its backward
        "estimated_gpu_gb": (16 * parameters + 4 * encoder + sum(storage.nbytes() for storage in kept.values())) / 1e9,
    }


def seconds(work: Callable[[], object], device: torch.device, budget: float) -> float:
    """The median time of a call. Calls repeat for `budget` seconds, after a warm-up of a fifth of that."""
    for limit in budget / 5, budget:
        times: list[float] = []
        while sum(times) < limit:
            start = time.perf_counter()
            work()
            synchronize(device)
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def peak_gb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def time_sampling(config: Config, args: argparse.Namespace, device: torch.device) -> dict[str, float]:
    """One picture's flow, extrapolated from one Euler step with guidance, beside a plain matrix product.

    A machine's speed drifts, so the two are timed in turns.
    """
    generator = make_model(VICIS, config, {}).generator.requires_grad_(False).to(device)
    noise, condition = torch.randn(1, *config.latent_shape).to(device), torch.randn(1, config.direction_dim).to(device)
    one_step = partial(flow_sample, generator, noise, condition, replace(config, flow_steps=1))
    product, product_flops = plain_product(device)
    steps, products = [], []
    with autocast(device):
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            one_step()
        for _ in range(TURNS):
            steps.append(seconds(one_step, device, args.seconds / TURNS))
            products.append(seconds(product, device, args.seconds / TURNS))
    taken, product_rate = statistics.median(steps), product_flops / statistics.median(products)
    return {
        "seconds_to_sample_a_latent": taken * config.flow_steps,
        "median_product_gflops": product_rate / 1e9,
        "sampling_share_of_that_rate": counter.get_total_flops() / taken / product_rate,
    }


def time_training(config: Config, args: argparse.Namespace, device: torch.device) -> dict[str, float]:
    model, frozen = make_model(VICIS, config, {}).to(device), random_frozen(config, device)

    def stepper(objective: nn.Module, optimizers: list[Any], cached: bool) -> Callable[[], object]:
        batch = random_batch(config, config.sets, args.set_size, cached)
        return lambda: train_step(objective, optimizers, pieces(batch, config, device), 1.0)

    def plain_adam() -> list[Any]:
        return [torch.optim.Adam(model.parameters(), config.lr, betas=(0.9, 0.99), fused=False)]

    peak, compiled = peak_flops(device), should_compile(args, config, device)
    step = stepper(make_objective(model, frozen, compiled, args.recompute), make_optimizers(model, config), True)
    start = time.perf_counter()
    step()
    figures = {"seconds_of_the_first_step": time.perf_counter() - start}  # with compiling, if any
    ours, memory = seconds(step, device, args.seconds), peak_gb(device)
    if args.busy:
        return figures | {"steps_a_second": 1 / ours} | beside_a_busy_core(step, device, args.seconds)
    del step
    cached = seconds(
        stepper(make_objective(model, frozen, False, args.recompute), plain_adam(), True), device, args.seconds
    )
    plain = seconds(stepper(Plain(model, frozen), plain_adam(), False), device, args.seconds)
    flops = counted_flops(config, args.set_size)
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
        start, steps = time.perf_counter(), 0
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
    parser = flags(__doc__)
    add = parser.add_argument
    add("--model", choices=list(BENCHED), default="tiny", help="a preset, or the authors' model")
    add("--sets", type=at_least(1), help="sets a step (default: what the preset puts on a device at once)")
    add("--pairs", type=at_least(1), help="pairs a set (default: the preset's)")
    add("--set-size", type=at_least(2), default=4, help="images in a set")
    add("--micro-sets", type=at_least(1), help="most sets on the device at once (default: the preset's)")
    add("--recompute", action="store_true", help="activation checkpointing")
    add("--compile", action=argparse.BooleanOptionalAction, help="compile our step (default: as train.py)")
    add("--seconds", type=at_least(1), default=10, help="the least time for which each variant is timed")
    add("--count-only", action="store_true", help="count parameters, FLOPs and memory, and run nothing")
    add("--sampling-only", action="store_true", help="time sampling alone, with the threads of sample.py")
    add("--busy", action="store_true", help="in place of the baselines, time our step beside a process that spins")
    add("--json", type=Path, help="also save the figures here")
    args = parser.parse_args()
    refuse_overwriting(args.json)
    config = BENCHED[args.model]
    device, sets = pick_device(args.device, config.use_gpu), args.sets or config.micro_sets or config.sets
    micro_sets = min(args.micro_sets or config.micro_sets or sets, sets)
    config = replace(config, sets=sets, pairs=args.pairs or config.pairs, micro_sets=micro_sets)

    torch.set_num_threads(config.threads or torch.get_num_threads())
    cuda = device.type == "cuda"
    name = torch.cuda.get_device_name(device) if cuda else f"{device}, {torch.get_num_threads()} threads"
    print(f"Preset {args.model}: {config.sets} sets of {args.set_size} x {config.pairs} pairs, on {name}", flush=True)
    figures = count(config, args.set_size, args.recompute)
    if not args.count_only:
        figures |= time_sampling(config, args, device)
        figures |= {} if args.sampling_only else time_training(config, args, device)
    for key, value in figures.items():
        print(f"  {key.replace('_', ' '):40}{value:12.4g}")
    if args.json:
        save_json({"model": args.model, "device": name, **figures}, args.json)


if __name__ == "__main__":
    run(main, "lower --sets, --pairs or --micro-sets, or add --recompute")
