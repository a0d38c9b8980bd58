"""A run that goes on from another one records all the runs that it descends from."""

from pydantic import BaseModel, TypeAdapter

from finetune_engine.contract.run_folder import RunFolder

LINEAGE_FILE = "lineage.json"


class Ancestor(BaseModel):
    run: str
    """The run's folder, as it was named at the time."""
    step: int
    data: list[str]


LINEAGE = TypeAdapter(list[Ancestor])


def ancestors_of(folder: RunFolder) -> list[Ancestor]:
    """Return the runs that this one descends from, from the first to its parent."""
    path = folder.parent_dir / LINEAGE_FILE
    return LINEAGE.validate_json(path.read_bytes()) if path.exists() else []
