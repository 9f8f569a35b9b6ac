"""Times the demo in a fresh home: `python -m perf.demo`. Run it on a quiet machine.

Exits with 1 if a target is missed.
"""

import io
import time

import av

from perf.site import Site, exit_by, home_argument, running


def seconds_to_first_video(site: Site) -> float:
    while not (episodes := site.get("episodes?limit=1")["items"]):
        if site.seconds > 600:
            raise TimeoutError("No episode was recorded in ten minutes.")
        time.sleep(0.5)
    with av.open(io.BytesIO(site.fetch(episodes[0]["video_url"])), "r") as video:
        next(video.decode(video=0))
    print(f"{site.seconds:5.0f} s  first playable video")
    return site.seconds


def main() -> None:
    with running(home_argument(__doc__), "--demo") as site:
        first_video = seconds_to_first_video(site)
        site.wait()
        rows = site.print_board("metaworld/demo")
        (stress_test,) = site.get("runs?kind=stress")["items"]
    for finding in stress_test["result"]["findings"]:
        print(finding["text"])
    trained = [row for row in rows if row["policy"] not in ("expert", "zero") and not row["partial"]]
    best = max(trained, key=lambda row: row["value"])
    exit_by(
        {
            "a video within 60 s": first_video <= 60,
            "four full rows": len(trained) == 2 and len(rows) == 4,
            "all of it, with the stress test, within 600 s": max(site.ended.values()) <= 600,
            "75% overall": best["value"] >= 0.75,
            "50% on pick-place": best["tasks"]["pick-place"] >= 0.5,
        }
    )


if __name__ == "__main__":
    main()
