"""The example runs as a user would run it, on the real model."""

import os
import re
import subprocess
import sys

import pytest

hub = pytest.importorskip("huggingface_hub", reason="needs the examples extra")

from examples import quantized_llm as example  # noqa: E402

# In a process of its own, since no timeout of the client's covers a name lookup that hangs.
_PROBE = "import sys, huggingface_hub; huggingface_hub.get_hf_file_metadata(sys.argv[1])"
_PROBE_SECONDS = 10


@pytest.fixture
def folder():
    cached = [hub.try_to_load_from_cache(example.MODEL, name) for name in example.FILES]
    if all(isinstance(path, str) for path in cached):
        return os.path.dirname(cached[0])
    try:
        command = [sys.executable, "-c", _PROBE, hub.hf_hub_url(example.MODEL, "config.json")]
        subprocess.run(command, timeout=_PROBE_SECONDS, check=True, capture_output=True)
    except subprocess.SubprocessError:
        pytest.skip(f"{example.MODEL} is not cached, and the hub cannot be reached")
    return example.find_model(example.MODEL)


def test_the_quantized_model_answers_and_is_a_little_more_perplexed(folder, tmp_path):
    (text := tmp_path / "declaration.txt").write_text(
        "We hold these truths to be self-evident, that all men are created equal, that they are"
        " endowed by their Creator with certain unalienable Rights, that among these are Life,"
        " Liberty and the pursuit of Happiness."
    )
    words = "--formats bf16 int4/32+zero --new-tokens 6 --passages 1 --length 36"
    command = [sys.executable, example.__file__, "--model", folder, "--text", text, *words.split()]
    # The suite's flags leave XLA's code unoptimised, which a real model cannot afford.
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    shown = subprocess.check_output(command, env=environment, encoding="utf-8")
    print(shown)
    rows = re.findall(r"^\S+ +([\d.]+) +([\d.]+) +'The capital of France is Paris", shown, re.M)
    (size, perplexity), (int4_size, int4_perplexity) = (map(float, row) for row in rows)
    assert int4_size < size / 3
    assert perplexity < int4_perplexity < 2 * perplexity < 10
