"""Podman with a store of the tests' own, and a base image that is made from this machine's files."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from spa_rl.envs.verifiable.code.packages import find_packages
from spa_rl.envs.verifiable.code.sandbox import PYTHON

BASE = "localhost/base"
# The names under which tasks ask for an image. No registry is ever asked.
ALIASES = ("docker.io/library/python:3.12-slim", "docker.io/library/ubuntu:24.04", "localhost/own/image:1")
PROGRAMS = """bash sh cat chmod comm cp curl date dirname env find git grep head id ls mkdir mv realpath rm sed seq
    sleep sort tar timeout touch tr xargs""".split()
# crun and the usual limits do not work inside every CI machine's own container.
SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
pull_policy = "never"
tmp_dir = "{home}/tmp"
"""


def podman(*words, **options):
    done = subprocess.run(["podman", *map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def environment_for(home):
    (home / "containers.conf").write_text(SETTINGS.format(home=home))
    (home / "storage.conf").write_text(
        f'[storage]\ndriver = "overlay"\ngraphroot = "{home}/store"\nrunroot = "{home}/run"\n'
    )
    return {"CONTAINERS_CONF": str(home / "containers.conf"), "CONTAINERS_STORAGE_CONF": str(home / "storage.conf")}


def import_base(home):
    """It has bash, git, a few tools, and this Python with pytest."""
    library = Path(sysconfig.get_path("stdlib"))
    programs = [shutil.which(name) for name in PROGRAMS]
    binaries = [*programs, PYTHON, *library.glob("lib-dynload/*.so")]
    needed = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    # Programs that a task downloads, such as uv, need these too.
    system = Path(re.search(r"(/\S+)/libc\.so", needed)[1])
    common = [system / name for name in ("libgcc_s.so.1", "libpthread.so.0", "librt.so.1", "libdl.so.2")]
    site = Path("/opt/packages")
    unused = {"site-packages", "test", "idlelib", "tkinter", "ensurepip"}
    with tarfile.open(home / "base.tar", "w", dereference=True) as archive:

        def link(name, target):
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, str(target)
            archive.addfile(entry)

        def text(name, content, mode=0o755):
            (home / "file").write_text(content)
            (home / "file").chmod(mode)
            archive.add(home / "file", name)

        for path in {*re.findall(r"(/\S+) \(0x", needed), *map(str, common), str(PYTHON)}:
            archive.add(path)
        for path in programs:
            archive.add(path, f"usr/bin/{Path(path).name}")
        for path in library.iterdir():
            if path.name not in unused and not path.name.startswith("config-"):
                archive.add(path, filter=lambda entry: None if ".opt-" in entry.name else entry)
        for path in find_packages(["pytest"]).paths:
            archive.add(path, site / path.name)
        link("bin", "usr/bin")
        link("opt/bin/python", PYTHON)
        text("opt/bin/pytest", '#!/bin/sh\nexec python -m pytest "$@"\n')
        text(f"{library}/site-packages/packages.pth", str(site))
        text("etc/passwd", "root:x:0:0::/root:/bin/bash\nagent:x:1000:1000::/tmp:/bin/bash\n")
        for name in ("tmp", "var/tmp", "root"):
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            archive.addfile(entry)
    # Python is only on the image's own PATH, which a login shell would drop.
    podman("import", "--change", "ENV PATH=/opt/bin:/usr/bin", home / "base.tar", BASE)
    podman("tag", BASE, *ALIASES)
    (home / "base.tar").unlink()


def image_with(folder, name, steps=""):
    """Build an image that has this folder as /testbed, as SWE-bench's images do."""
    podman(
        "build",
        "--quiet",
        "--network=host",
        "--tag",
        name,
        "--file",
        "-",
        folder,
        input=f"FROM {BASE}\nCOPY . /testbed\n{steps}",
    )
    return name


def containers():
    return podman("ps", "--all", "--quiet").split()


def is_usable():
    return bool(shutil.which("podman") and shutil.which("runc")) and os.geteuid() == 0 and sys.platform == "linux"
