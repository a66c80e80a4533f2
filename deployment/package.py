#!/usr/bin/env python3
"""Builds the release binary for this machine, and packages it as an archive, npm packages and a wheel.

It also packs the crates. It uploads nothing.
"""

import argparse
import sys
from pathlib import Path

from release import archive, crates, npm, wheel
from release.binary import Binary
from release.errors import ReleaseError, run_main
from release.notices import build_notices
from release.optimization import build_optimized_binary
from release.platforms import PLATFORMS
from release.workspace import NAME, ROOT, Workspace, build_executable


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="package this binary instead of building one")
    parser.add_argument(
        "--out",
        dest="output_directory",
        metavar="OUT",
        type=Path,
        default=ROOT / "dist",
        help="default: dist",
    )
    parser.add_argument(
        "--all-platforms",
        action="store_true",
        help="make the npm launcher depend on every platform's package, not only this machine's",
    )
    parser.add_argument(
        "--no-pgo",
        dest="uses_pgo",
        action="store_false",
        help="build without profile-guided optimization, in half the time",
    )
    options = parser.parse_args()

    workspace = Workspace.from_checkout()
    binary = Binary.from_file(options.binary or build_binary(options.uses_pgo))
    if binary.version != workspace.version:
        raise ReleaseError(
            f"{binary.path} has version {binary.version}; expected {workspace.version}"
        )
    documents = workspace.read_documents() | {"THIRD-PARTY-NOTICES": build_notices()}
    platforms = PLATFORMS if options.all_platforms else [binary.platform]

    output_directory = recreate_directory(options.output_directory.resolve())
    for package_path in [
        archive.write_archive(output_directory, binary, documents),
        npm.write_launcher(output_directory, workspace, platforms),
        npm.write_platform_package(output_directory, workspace, binary, documents),
        wheel.write_wheel(output_directory, workspace, binary, documents),
        *crates.write_crates(output_directory, workspace),
    ]:
        print(package_path)


def build_binary(uses_pgo: bool) -> Path:
    # The benchmark that records the profile needs Linux.
    if uses_pgo and sys.platform == "linux":
        return build_optimized_binary()
    return build_executable(NAME, "--release")


def recreate_directory(directory: Path) -> Path:
    """Removes the packages of an earlier run, and nothing else."""
    directory.mkdir(parents=True, exist_ok=True)
    for suffix in ["tar.gz", "tgz", "whl", "crate"]:
        for stale_package in directory.glob(f"mcpizer-*.{suffix}"):
            stale_package.unlink()
    return directory


if __name__ == "__main__":
    run_main(main)
