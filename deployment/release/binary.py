"""A built binary and its system requirements."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import ReleaseError, capture_output
from .platforms import Platform, detect_platform

MAX_BYTES = 45 * 2**20
LINUX_RUNTIME = re.compile(r"(libc|libm|libdl|librt|libpthread|libgcc_s|ld-linux[\w-]*)\.so\.\d+")
# These ship with every macOS. The frameworks provide access to the certificate store.
MACOS_RUNTIME = re.compile(r"/usr/lib/lib(System|iconv|objc)\..*|/System/Library/Frameworks/.*")


@dataclass(frozen=True)
class Binary:
    path: Path
    version: str
    commit: str
    platform: Platform
    minimum_system_version: tuple[int, int]
    """The minimum glibc or macOS version."""

    @staticmethod
    def from_file(path: Path) -> "Binary":
        path = path.resolve()
        if (size := path.stat().st_size) >= MAX_BYTES:
            raise ReleaseError(
                f"{path} is {size / 2**20:.1f} MiB; the limit is {MAX_BYTES >> 20} MiB"
            )
        platform = detect_platform()
        if platform.system == "linux":
            minimum_version = find_required_glibc(
                capture_output("objdump", "--private-headers", path)
            )
        else:
            minimum_version = find_required_macos(capture_output("otool", "-l", path))
        release = json.loads(run_program(path, "version", "--json"))
        return Binary(path, release["version"], release["commit"], platform, minimum_version)


def run_program(program: Path, *arguments: str) -> str:
    # Help shows the values of MCPIZER_* variables, which must not end up in a package.
    return capture_output(program, *arguments, env={})


def find_required_glibc(headers: str) -> tuple[int, int]:
    check_libraries(LINUX_RUNTIME, re.findall(r"NEEDED +(\S+)", headers))
    return find_newest_version(re.findall(r"GLIBC_(\d+)\.(\d+)", headers), "glibc")


def find_required_macos(commands: str) -> tuple[int, int]:
    check_libraries(MACOS_RUNTIME, re.findall(r"_DYLIB\n.*\n +name (\S+)", commands))
    found = re.findall(r"(?:minos|LC_VERSION_MIN_MACOSX\n.*\n +version) (\d+)\.(\d+)", commands)
    return find_newest_version(found, "macOS")


def check_libraries(runtime: re.Pattern[str], libraries: list[str]) -> None:
    if extra_libraries := [library for library in libraries if not runtime.fullmatch(library)]:
        raise ReleaseError(
            f"the binary needs more than the C runtime: {', '.join(extra_libraries)}"
        )


def find_newest_version(versions: list[tuple[str, str]], system: str) -> tuple[int, int]:
    if not versions:
        raise ReleaseError(f"the binary declares no minimum {system} version")
    return max((int(major), int(minor)) for major, minor in versions)
