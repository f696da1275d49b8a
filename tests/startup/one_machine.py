"""The autoscaler's provider in the tests. It lies here since this folder is on the path of every Python they start."""

import time
import uuid
from functools import partial
from pathlib import Path
from unittest.mock import patch

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class Provider(FakeMultiNodeProvider):
    """Nodes are local processes. Each unpacks jobs in a folder of its own, or it would delete what another imports.

    No node comes while the head's home folder has the file `sold-out`.
    """

    def _create_node_with_resources_and_labels(self, *given):
        while (Path.home() / "sold-out").exists():
            time.sleep(0.1)
        own = partial(parameter.RayParams, runtime_env_dir_name=f"runtime_resources_{uuid.uuid4().hex[:8]}")
        with self.lock, patch.object(parameter, "RayParams", own):
            return super()._create_node_with_resources_and_labels(*given)
