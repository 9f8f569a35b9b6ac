"""Does augmentation let a policy that learnt from compressed video survive live frames? `python -m perf.augmentation`

One set of demonstrations is exported as compressed video and imported again. `tiny` is trained on the copy and on
the original, with and without augmentation, and all four are evaluated on the same test episodes.
"""

import os
import subprocess
import tempfile

from perf.site import ROLLYARD, arguments_parser, running

TASKS = ["pick-place", "door-open", "drawer-open", "button-press-topdown"]


def define_benchmark(home: str, resolution: int) -> str:
    definition, config = {"name": f"demo-{resolution}", "tasks": TASKS, "max_steps": 250}, {"resolution": resolution}
    code = f"from jobs.catalog.benchmarks import define; define('metaworld', {definition}, {config})"
    subprocess.run([*ROLLYARD, "shell", "-c", code], env={**os.environ, "ROLLYARD_HOME": home}, check=True)
    return f"demo-{resolution}"


def main() -> None:
    parser = arguments_parser(__doc__)
    parser.add_argument("--resolution", type=int, default=224, help="of the cameras; the policy sees 64 pixels")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, running(home := options.keep or scratch) as site:
        benchmark = define_benchmark(home, options.resolution)
        site.launch("collect", benchmark=benchmark, episodes=40, frame_stride=1, name="shown")
        export = site.launch("export", dataset="shown", format="lerobot", frames="lossy")
        site.wait()
        site.launch("import", path=site.get(f"runs/{export}")["result"]["path"], name="compressed")
        for dataset, frames in (("compressed", "compressed"), ("shown", "lossless")):
            for augment in ("off", "on"):
                name = f"{frames}-{augment}"
                site.launch("train", dataset=dataset, augment=augment, name=name)
                site.launch("evaluate", policy=name, benchmark=benchmark, episodes=25)
        site.wait()
        site.print_board(benchmark)


if __name__ == "__main__":
    main()
