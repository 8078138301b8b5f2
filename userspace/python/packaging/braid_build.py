"""The build backend: maturin's, with the `braid` command and the NCCL plugin added to its wheel.

maturin builds one crate. The other two are installed as `bin/braid` and `lib/libnccl-net-braid.so`, where the command
expects the plugin.

With `--config-settings manylinux=ARCH` everything is linked by zig against glibc 2.28, for any x86_64 or aarch64 host.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import subprocess
import sys
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Settings = Mapping[str, Any] | None

_GLIBC = "2.28"
_ARCHITECTURES = ("x86_64", "aarch64")
_EXECUTABLE_FILE = 0o100755


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return ["cargo-zigbuild", "ziglang"] if _manylinux_target(config_settings) else []


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    import maturin

    cargo, options, profile = ["cargo", "build"], [], ["--profile", "pip"]
    if target := _manylinux_target(config_settings):
        os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
        # A wheel for other hosts is built once, so it gets the optimisation of the `dist` profile.
        os.environ.update(CARGO_PROFILE_RELEASE_LTO="fat", CARGO_PROFILE_RELEASE_CODEGEN_UNITS="1")
        profile = ["--release"]
        cargo = ["cargo-zigbuild", "zigbuild", "--target", f"{target}.{_GLIBC}"]
        options = ["--zig", "--target", target, "--compatibility", f"manylinux_{_GLIBC.replace('.', '_')}"]
    os.environ["MATURIN_NO_MISSING_BUILD_BACKEND_WARNING"] = "1"

    name: str = maturin.build_wheel(wheel_directory, {"maturin.build-args": options + profile})
    built = _build([*cargo, *profile, "-p", "braid-cli", "-p", "braid-nccl"])
    add_programs(Path(wheel_directory, name), built["braid"], built["libnccl_net_braid.so"])
    return name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    import maturin

    name: str = maturin.build_sdist(sdist_directory, config_settings)
    return name


def _manylinux_target(settings: Settings) -> str | None:
    architecture = (settings or {}).get("manylinux")
    if architecture and architecture not in _ARCHITECTURES:
        raise ValueError(f"bad manylinux={architecture}: expected {' or '.join(_ARCHITECTURES)}")
    return f"{architecture}-unknown-linux-gnu" if architecture else None


def _build(cargo: list[str]) -> dict[str, Path]:
    """Runs cargo, and returns what it made by file name."""
    output = subprocess.run([*cargo, "--message-format=json-render-diagnostics"], stdout=subprocess.PIPE, check=True)
    messages = [json.loads(line) for line in output.stdout.splitlines() if line.startswith(b"{")]
    return {Path(file).name: Path(file) for message in messages for file in message.get("filenames", [])}


def add_programs(wheel: Path, command: Path, plugin: Path) -> None:
    """Rewrites the wheel with both, and with its record of hashes brought up to date."""
    with zipfile.ZipFile(wheel) as old:
        entries = [(entry, old.read(entry)) for entry in old.infolist()]
    record, lines = next(each for each in entries if each[0].filename.endswith(".dist-info/RECORD"))
    data = record.filename.replace(".dist-info/RECORD", ".data")
    added = []
    # A wheel cannot hold a link, so RCCL's name is a copy.
    for name, source in {
        "scripts/braid": command,
        "data/lib/libnccl-net-braid.so": plugin,
        "data/lib/librccl-net-braid.so": plugin,
    }.items():
        entry, content = zipfile.ZipInfo(f"{data}/{name}", record.date_time), source.read_bytes()
        entry.external_attr = _EXECUTABLE_FILE << 16
        added.append((entry, content))
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        lines = f"{entry.filename},sha256={digest},{len(content)}\n".encode() + lines
    with zipfile.ZipFile(wheel, "w") as new:
        for entry, content in added + entries:
            new.writestr(entry, lines if entry is record else content, zipfile.ZIP_DEFLATED)
