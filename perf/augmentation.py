"""Does augmentation let a policy that learnt from compressed video survive live frames? `python -m perf.augmentation`

One set of demonstrations is exported as compressed video and imported again. `tiny` is trained on the copy and on
the original, with and without augmentation, and all four play the same test scenes on live frames.
"""

from perf.site import home_argument, running

BENCHMARK = "metaworld/demo"


def main() -> None:
    with running(home_argument(__doc__)) as site:
        site.launch("collect", benchmark=BENCHMARK, episodes=40, frame_stride=1, name="shown")
        export = site.launch("export", dataset="shown", format="lerobot", frames="lossy")
        site.wait()
        site.launch("import", path=site.get(f"runs/{export}")["result"]["path"], name="compressed")
        for dataset, frames in (("compressed", "compressed"), ("shown", "lossless")):
            for augment in ("off", "on"):
                name = f"{frames}-{augment}"
                site.launch("train", dataset=dataset, augment=augment, name=name)
                site.launch("evaluate", policy=name, benchmark=BENCHMARK, episodes=25)
        site.wait()
        site.print_board(BENCHMARK)


if __name__ == "__main__":
    main()
