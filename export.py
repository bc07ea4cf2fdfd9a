"""Copy a checkpoint for sharing. It samples, scores and fine-tunes, but holds no thumbnail or path of a photo.

python export.py --ckpt runs/toy/ckpt.pt --out toy.pt
"""

from nanovicis.cli import parse_flags, run_script
from nanovicis.extras.export import Export, write_export

if __name__ == "__main__":
    run_script(lambda: write_export(parse_flags(__doc__, Export)))
