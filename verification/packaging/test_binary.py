"""Tests of binary inspection and the man page. Those that need a real binary use the debug build."""

import json
import os
import re
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from release.binary import MAX_BYTES, Binary, find_required_glibc, find_required_macos, run_program
from release.errors import ReleaseError
from release.manual import build_man_page, iter_paragraphs
from release.workspace import ROOT

PROGRAM = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/mcpizer"

OBJDUMP = """
  NEEDED               libgcc_s.so.1
  NEEDED               libc.so.6
    0x069691b4 0x00 04 GLIBC_2.34
    0x0d696919 0x00 09 GLIBC_2.9
"""
OTOOL = """
      cmd LC_BUILD_VERSION
    minos 11.0
  version 1167.5
          cmd LC_LOAD_DYLIB
      cmdsize 56
         name /usr/lib/libSystem.B.dylib (offset 24)
"""


class SystemRequirementsTest(unittest.TestCase):
    def test_minimum_system_version_is_highest_referenced_version(self) -> None:
        self.assertEqual(find_required_glibc(OBJDUMP), (2, 34))
        self.assertEqual(find_required_macos(OTOOL), (11, 0))

    def test_library_outside_c_runtime_is_rejected(self) -> None:
        with self.assertRaisesRegex(ReleaseError, r"runtime: libcrypto\.so\.3$"):
            find_required_glibc(OBJDUMP.replace("libgcc_s.so.1", "libcrypto.so.3"))
        with self.assertRaisesRegex(ReleaseError, "runtime: /opt/libssl"):
            find_required_macos(OTOOL.replace("/usr/lib/libSystem", "/opt/libssl"))

    def test_binary_of_45_mib_is_rejected(self) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.truncate(MAX_BYTES)
            with self.assertRaisesRegex(ReleaseError, "45.0 MiB"):
                Binary.from_file(Path(file.name))


class HelpTextTest(unittest.TestCase):
    def test_man_page_lists_subcommands_and_flags_without_environment_values(self) -> None:
        with mock.patch.dict(os.environ, {"MCPIZER_HOST": "the-packagers-own"}):
            page = build_man_page(PROGRAM, "1.2.3").replace(r"\-", "-")
        self.assertIn(".SS mcpizer audit verify\n", page)
        self.assertNotIn("the-packagers-own", page)
        flags = re.findall(r"^ {6}(--.*)", run_program(PROGRAM, "serve", "--help"), re.MULTILINE)
        self.assertIn("--port <PORT>", flags)
        for flag in flags:
            self.assertIn(f".TP\n\\fB{flag}\\fR\n", page)

    def test_iter_paragraphs_escapes_roff_syntax(self) -> None:
        lines = list(iter_paragraphs(".well-known\n'a' \\n …"))
        self.assertEqual(lines, [r"\&.well\-known", r"\(aqa\(aq \en \[u2026]"])

    def test_deployment_examples_use_only_known_serve_flags_and_variables(self) -> None:
        known = set(re.findall(r"MCPIZER_\w+|--[\w-]+", run_program(PROGRAM, "serve", "--help")))
        command = (ROOT / "deployment/Dockerfile").read_text().partition("\nCMD ")[2]
        used = {word for word in json.loads(command) if word.startswith("--")}
        for name in ["compose/compose.yaml", "kubernetes/mcpizer.yaml", "cloud-run/service.yaml"]:
            text = (ROOT / "deployment" / name).read_text()
            used |= set(re.findall(r"MCPIZER_\w+|(?<=- )--[\w-]+", text))
        self.assertIn("MCPIZER_STORE", used)
        self.assertEqual(used - known, set())
