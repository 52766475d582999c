import os

os.environ.setdefault("MLX_ENABLE_TF32", "0")

import minigen

# isort: split
import pytest
import tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("byte-level"))


@pytest.fixture(scope="session")
def piece_folder(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("sentencepiece"), tiny.tokenizer_json("sentencepiece"))


@pytest.fixture(scope="session")
def vocabulary(folder):
    return minigen.Vocabulary.from_file(folder / "tokenizer.json", eos_ids=[1])


@pytest.fixture
def engine(folder):
    return minigen.load(folder)


@pytest.fixture(scope="session")
def smollm():
    return minigen.load(SMOLLM, dtype="float32")
