"""Score a model of a table by a small CNN of the real photos, which shares nothing with the model's encoder.

python experiments/cnn_judge.py --ckpt runs/table/ckpt.pt --queries 200

It takes the flags of eval.py, and prints the same table.
"""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from eval import eval_flags, open_model, publish, score_attributes
from nanovicis.attributes import UNKNOWN, Attributes
from nanovicis.cache import hashed
from nanovicis.catalogue import Table
from nanovicis.datasets import Source
from nanovicis.flags import made_of
from nanovicis.frozen import Images
from nanovicis.images import read_images, to_pil
from nanovicis.judges import teaching_files
from nanovicis.networks import Weights
from nanovicis.outputs import refuse_overwriting
from nanovicis.runtime import progress, run_script
from nanovicis.trials import Scoring
from sample import Opening

SIDE = 32
STEPS = 1500


class CNNJudge:
    """It is fitted on the training photos, with every value of an attribute weighing the same."""

    name = "a small CNN, fitted on the training photos"

    def __init__(self, dataset: Table, held_out: Images):
        if not (files := teaching_files(dataset, held_out)):
            raise ValueError(f"{dataset.root} has only held-out photos: the CNN needs others to learn from.")
        table: Attributes = dataset.concepts(files)
        self.counts = [len(values) for values in table.values.values()]
        torch.manual_seed(0)
        self.cnn = nn.Sequential()
        for inputs, outputs in (3, 32), (32, 64), (64, 128):
            self.cnn.extend(
                [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
            )
        self.cnn.extend([nn.Flatten(), nn.Dropout(0.3), nn.Linear(128 * (SIDE // 8) ** 2, sum(self.counts))])
        rows = files.rows()
        labels = table.labels[rows]

        def fitted() -> Weights:
            self.fit(read_images((files[row] for row in rows), SIDE), torch.from_numpy(labels))
            return self.cnn.state_dict()

        name = hashed(inspect.getsource(CNNJudge), files.keys()[rows].tobytes(), labels.tobytes(), str(self.counts))
        self.cnn.load_state_dict(dataset.cache.remembered(f"CNN-{name}", fitted))
        self.cnn.eval()

    def logits(self, pictures: Tensor) -> tuple[Tensor, ...]:
        return self.cnn(pictures / 127.5 - 1).split(self.counts, dim=1)

    def fit(self, pictures: Tensor, labels: Tensor) -> None:
        sizes = [torch.bincount(x[x != UNKNOWN], minlength=n) for x, n in zip(labels.T, self.counts, strict=True)]
        adam = torch.optim.AdamW(self.cnn.parameters(), weight_decay=0.05)
        schedule = torch.optim.lr_scheduler.OneCycleLR(adam, 2e-3, STEPS)
        for step in progress(range(STEPS), desc="fitting the judge", leave=False):
            batch = torch.randint(len(pictures), (64,))
            every = self.logits(pictures[batch].flip(-1) if step % 2 else pictures[batch])
            losses = [
                F.cross_entropy(logits, truth, 1 / size.clamp(min=1), ignore_index=UNKNOWN).nan_to_num()
                for logits, truth, size in zip(every, labels[batch].T, sizes, strict=True)
            ]
            torch.stack(losses).sum().backward()
            adam.step()
            adam.zero_grad()
            schedule.step()

    @torch.no_grad()
    def __call__(self, pictures: Tensor, digests: Sequence[int] = ()) -> np.ndarray:
        return torch.stack([logits.argmax(1) for logits in self.logits(read_images(to_pil(pictures), SIDE))], 1).numpy()


def main() -> None:
    args = eval_flags(__doc__).parse_args()
    refuse_overwriting(args.json)
    sampler, dataset, held_out = open_model(made_of(args, Opening), made_of(args, Source))
    if not isinstance(dataset, Table) or sampler.frozen.retrieves:
        raise ValueError(f"{args.ckpt} draws no pictures of a table: give a checkpoint of --dataset table that does.")
    publish(
        score_attributes(sampler, dataset, held_out, made_of(args, Scoring), CNNJudge(dataset, held_out)), args.json
    )


if __name__ == "__main__":
    run_script(main)
