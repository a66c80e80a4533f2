"""The release metadata of the checkout. Cargo.toml is the source of the version and licence."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import ReleaseError, capture_output

ROOT = Path(__file__).resolve().parents[2]
NAME = "mcpizer"


def run_cargo(*arguments: str | Path, env: Mapping[str, str] | None = None) -> str:
    return capture_output("cargo", *arguments, "--locked", cwd=ROOT, env=env)


def build_executable(package: str, *flags: str, env: Mapping[str, str] | None = None) -> Path:
    message_format = "--message-format=json-render-diagnostics"
    messages = run_cargo("build", f"--package={package}", message_format, *flags, env=env)
    built = [json.loads(line).get("executable") for line in messages.splitlines()]
    return Path(next(path for path in built if path))


def read_cargo_metadata(*flags: str) -> Any:
    return json.loads(run_cargo("metadata", "--format-version=1", *flags))


@dataclass(frozen=True)
class Crate:
    name: str
    version: str
    directory: Path
    is_private: bool


@dataclass(frozen=True)
class Workspace:
    version: str
    description: str
    repository: str | None
    licence: str | None
    """An SPDX expression."""
    licence_texts: dict[str, bytes]
    commit: str
    crates: list[Crate]
    """The binary's crate, and the workspace crates that it depends on."""

    @staticmethod
    def from_checkout() -> "Workspace":
        members = {
            package["name"]: package for package in read_cargo_metadata("--no-deps")["packages"]
        }
        program = members[NAME]
        # MAJOR.MINOR.PATCH is the only version syntax that Cargo, npm and PyPI share.
        if not re.fullmatch(r"\d+\.\d+\.\d+", program["version"]):
            raise ReleaseError(f"the version {program['version']} is not MAJOR.MINOR.PATCH")
        texts = sorted(file for file in ROOT.glob("LICEN[CS]E*") if file.is_file())
        return Workspace(
            version=program["version"],
            description=program["description"],
            repository=program["repository"],
            licence=program["license"],
            licence_texts={file.name: file.read_bytes() for file in texts},
            commit=capture_output("git", "rev-parse", "HEAD", cwd=ROOT).strip(),
            crates=list_crates(members),
        )

    def read_documents(self) -> dict[str, bytes]:
        """Returns the README and licence files, which every package includes."""
        return {"README.md": (ROOT / "README.md").read_bytes()} | self.licence_texts


def list_crates(members: dict[str, Any]) -> list[Crate]:
    names = [NAME]
    for name in names:
        for dependency in members[name]["dependencies"]:
            is_workspace_crate = "path" in dependency and dependency["kind"] != "dev"
            if is_workspace_crate and dependency["name"] not in names:
                names.append(dependency["name"])
    return [
        Crate(
            name=name,
            version=members[name]["version"],
            directory=Path(members[name]["manifest_path"]).parent,
            is_private=members[name]["publish"] not in (None, ["crates-io"]),
        )
        for name in sorted(names)
    ]
