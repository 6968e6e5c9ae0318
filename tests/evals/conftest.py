from textwrap import dedent

import pytest

from ringi.evals.runner import Evaluation
from ringi.evals.suite import load_suite


@pytest.fixture
def suite(tmp_path):
    """Load cases from the text of a file."""

    def load(text, name="cases.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())
        return load_suite([tmp_path / name])

    return load


@pytest.fixture
def evaluate(world, suite):
    """Run cases on the world's servers and scripted model, and return the report."""

    async def run(agent, text, *, on_trial=lambda *_: None, settings=None, **options):
        evaluation = Evaluation(agent, suite(text), **options)
        return await evaluation.run(settings or world.settings(), on_trial)

    return run
