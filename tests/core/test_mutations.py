"""However a file is damaged, reading it ends in an answer or in one line. `scripts/fuzz.py` goes further."""

import pytest

from tests.mutations import check_mutations
from tests.parsers import TARGETS
from tests.support import in_child

# Most inputs cost a whole command. Those of these targets cost far less.
MORE_INPUTS = {"libraries": 1000, "params": 600, "footers": 100, "run_logs": 60, "bundles": 40}


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_copies_of_sound_files(corpus, tmp_path, name):
    samples, check = TARGETS[name](corpus, tmp_path)

    def survives():
        check_mutations(samples, check, MORE_INPUTS.get(name, 20))
        return True

    assert in_child(survives), "the process was killed"
