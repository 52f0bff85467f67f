"""A mounted tree for the tests of the gateways, the SDKs and the integrations.

FORKD_TEST_BINARY names the forkd under test, and FORKD_TEST_VMM its VMM.
"""

import pytest
from trees import mounted


@pytest.fixture(scope="session")
def tree():
    """The tree that most tests share. Its snapshot `py` has Python with numpy imported."""
    with mounted() as tree:
        tree.forkd(
            "bake",
            "py",
            "--debian",
            "python3,python3-numpy",
            "--warm",
            "import numpy",
            "--memory",
            "1G",
        )
        yield tree
