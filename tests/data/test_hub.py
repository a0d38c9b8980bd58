"""These tests load Hub datasets and models through the real libraries, from a stand-in server."""

import shutil

import pyarrow
import pyarrow.parquet
import pytest

from finetune_engine.contract.errors import InputError
from finetune_engine.worker.client import Worker
from support import tiny
from support.helpers import request_for
from support.hub_stand_in import COMMIT, serving

DATASET_CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train, path: short/train.parquet}
  - {split: test, path: short/test.parquet}
- config_name: long
  data_files:
  - {split: train, path: long/train.parquet}
---
"""
FILES = {"short/train": tiny.PAIRS[:4], "short/test": tiny.PAIRS[4:6], "long/train": tiny.PAIRS[6:]}


@pytest.fixture(scope="module")
def worker(tmp_path_factory, model):
    root = tmp_path_factory.mktemp("hub")
    shutil.copytree(model, root / "owner/model")
    for name, rows in FILES.items():
        (path := root / f"owner/colours/{name}.parquet").parent.mkdir(parents=True, exist_ok=True)
        records = [{"question": question, "answer": answer} for question, answer in rows]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    (root / "owner/colours/README.md").write_text(DATASET_CARD)
    (root / "owner/sheet").mkdir()
    tiny.write_csv(root / "owner/sheet/train.csv", [("Which agent?", "007"), ("Which price?", "1.10")])
    with serving(root, tmp_path_factory.mktemp("hub-home")) as environment:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("os.environ", environment)
            worker = Worker()
        with worker:
            yield worker


def pairs_in(worker, data, preview=False, **settings):
    report = worker.inspect(request_for("owner/model", data, **settings), 100, preview=preview)
    return [tuple(message["content"] for message in example.messages) for example in report.examples]


@pytest.mark.parametrize("preview", [True, False])
@pytest.mark.parametrize("name", FILES)
def test_a_hub_dataset_is_read_by_config_and_split(worker, name, preview):
    config, split = name.split("/")
    assert pairs_in(worker, "owner/colours", preview, data_config=config, data_split=split) == FILES[name]


def test_the_cells_of_a_csv_on_the_hub_stay_text(worker):
    assert pairs_in(worker, "owner/sheet") == [("Which agent?", "007"), ("Which price?", "1.10")]


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ("owner/colours", {}, "data_config"),
        ("owner/colours", {"data_config": "short", "data_split": "dev"}, "has the splits train, test"),
        ("owner/missing", {}, "Data not found"),
    ],
)
def test_a_wrong_dataset_config_or_split_is_refused(worker, data, settings, message):
    with pytest.raises(InputError, match=message):
        pairs_in(worker, data, **settings)


def test_a_hub_model_is_pinned_to_its_commit_and_an_unknown_one_is_refused(worker):
    assert worker.model_facts(request_for("owner/model")).revision == COMMIT
    with pytest.raises(InputError, match="Model not found"):
        worker.model_facts(request_for("owner/missing"))
