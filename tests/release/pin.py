"""`python -m tests.release.pin VERSION [surface] [stores]` has a release's own code write what pins it."""

import sys
import tempfile

from tests.release.releases import BEFORE_HARNESS, HERE, Release


def main(version, *parts):
    if version == BEFORE_HARNESS:
        sys.exit(f"{version} has no harness/. To pin it again, run this command in a checkout of e2e5d0b.")
    target = HERE / version
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        release = Release(version, folder)
        if not parts or "surface" in parts:
            (target / "surface.txt").write_text(release.run(HERE / "surface.py", release.root))
        if not parts or "stores" in parts:
            print(release.run("-m", "harness.write_stores", target), end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
