"""Time fp32 and bf16 in turns, on random weights: what --precision gains on this machine.

python experiments/bench_precision.py
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from data import pieces
from experiments.timing import BENCHED, Work, euler_step, in_turns, random_batch, random_frozen, random_pictures
from model import VICIS
from nanovicis.cache import BATCH
from nanovicis.flags import at_least, flags, made_of
from nanovicis.machine import Compute, Hardware, has_bf16, pick_compute
from nanovicis.meter import plain_product
from nanovicis.parallel import Objective
from nanovicis.runtime import run_script
from train import make_optimizers, train_step


def sampling(compute: Compute) -> Work:
    return euler_step(BENCHED["released"], compute)[0]


def caching(preset: str, role: str, compute: Compute) -> Work:
    frozen = random_frozen(BENCHED[preset], compute)
    pictures = random_pictures(getattr(frozen, role).size, BATCH)
    return partial(frozen.encoded if role == "encoder" else frozen.latents, pictures)


def training(preset: str, compute: Compute) -> Work:
    config = BENCHED[preset]
    model = VICIS(config).to(compute.device)
    work = pieces(random_batch(config, config.sets, 4, cached=True), config.sets, 0, compute.device)
    return partial(
        train_step, Objective(model, random_frozen(config, compute)), make_optimizers(model, config), work, 1
    )


JOBS: dict[str, Callable[[Compute], Work]] = {
    "product": lambda compute: plain_product(compute.device, compute.dtype(0))[0],
    "sampling": sampling,  # an Euler step of the authors' model
    "dinov2": partial(caching, "retrieval", "encoder"),
    "vae": partial(caching, "small", "autoencoder"),
    **{preset: partial(training, preset) for preset in ("toy", "tiny", "small", "retrieval")},
}


def main() -> None:
    parser = flags(__doc__, Hardware)
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS), help="a preset is a training step")
    parser.add_argument("--seconds", type=at_least(1), default=10, help="the least time for which each is timed")
    args = parser.parse_args()
    device = pick_compute(made_of(args, Hardware)).device
    print(
        f"This {device.type} {'has bf16 in hardware' if has_bf16(device) else 'only emulates bf16, which takes long'}."
    )
    print(f"{'seconds':12}{'fp32':>10}{'bf16':>10}{'gain':>10}")
    for name in args.jobs:
        works = [JOBS[name](Compute(device, precision)) for precision in ("fp32", "bf16")]
        fp32, bf16 = in_turns(works, device, args.seconds)
        print(f"{name:12}{fp32:10.4f}{bf16:10.4f}{fp32 / bf16:10.2f}", flush=True)


if __name__ == "__main__":
    run_script(main)
