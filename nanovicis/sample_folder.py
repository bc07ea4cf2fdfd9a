"""Where sample.py writes: in the place of an earlier call's pictures, and of nothing else."""

from pathlib import Path

from PIL import Image

from nanovicis.datasets.images import save_picture
from nanovicis.distributed import print0
from nanovicis.files import UserError, is_ours, refuse_overwriting


class SampleFolder:
    def __init__(self, out: Path, samples: int, inputs: list[Path], gallery: Path | None):
        """It refuses at once what it could not write later. With no `samples`, it is a ranking's."""
        self.paths = [out / f"{n}.png" for n in range(samples)]
        self.sheet = out / ("grid.png" if samples else "ranked.png")
        self.pictures: list[Image.Image] = []
        for path in self.paths:
            refuse_overwriting(path, "sample")
        refuse_overwriting(self.sheet, "figure")
        if gallery and gallery.resolve() == out.resolve():
            raise UserError(f"The samples would replace photos of the gallery {out}: choose another --out.")
        inputs = [path.resolve() for path in inputs]
        if clashes := [path for path in [*self.paths, self.sheet] if path.resolve() in inputs]:
            raise UserError(f"The output would overwrite the input {clashes[0]}: choose another --out.")
        self.earlier = [path for path in out.glob("*.png") if is_ours(path, "sample") and path.resolve() not in inputs]

    def add(self, picture: Image.Image) -> None:
        while self.earlier:  # only now that there is something in their place
            self.earlier.pop().unlink()
        save_picture(picture, path := self.paths[len(self.pictures)], "sample")
        if "path" in picture.info:
            print0(f"{path} is {picture.info['path']}")
        self.pictures.append(picture)
