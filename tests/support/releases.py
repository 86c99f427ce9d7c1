"""The source of released versions, from the repository's history."""

import io
import subprocess
import tarfile

import pytest

from support.site import ROOT

_COMMITS = {"0.1.0": "50dff87", "0.2.0": "4853a9b"}


def source_of(version, folder):
    """Unpacks it into the folder, which a node then takes as its PYTHONPATH."""
    command = ["git", "archive", _COMMITS[version], "bridge", "mediator"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("the repository's history is not here")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extraction_filter = getattr(tarfile, "data_filter", None)
        source.extractall(folder)
    return folder
