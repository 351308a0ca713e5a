"""Copies the files of a bundled example."""

import shutil
from importlib import resources
from pathlib import Path

from rnnbuild.errors import RnnbuildError, suggest_name
from rnnbuild.spec import load_spec
from rnnbuild.spec.data import SPLITS
from rnnbuild.utils.atomic_write import replace_file

_PACKAGE = Path(str(resources.files("rnnbuild")))
# A wheel has them inside the package, and a checkout beside it.
EXAMPLES = _PACKAGE / "specs" if (_PACKAGE / "specs").is_dir() else _PACKAGE.parent / "specs"


def copy_example(name: str, directory: Path) -> str:
    """Copy the example's data to `directory`, and return the text of its spec."""
    names = sorted(path.stem for path in EXAMPLES.glob("*.yaml"))
    if name not in names:
        raise RnnbuildError(f"There is no example {name!r}. {suggest_name(name, names)}")
    spec = load_spec(EXAMPLES / f"{name}.yaml")
    sources = {file for split in SPLITS for path in spec.data.get_paths(split) for file in Path(path).parent.iterdir()}
    if cell_path := spec.model.cell.rpartition(":")[0]:
        sources.add(Path(cell_path))
    copies = {directory / source.relative_to(EXAMPLES): source for source in sorted(sources)}
    for destination, source in copies.items():
        if destination.exists() and destination.read_bytes() != source.read_bytes():
            raise RnnbuildError(f"{destination} already exists, and is not the example's. Use another directory.")
    for destination, source in copies.items():
        with replace_file(destination) as file:
            shutil.copyfile(source, file)
    return (EXAMPLES / f"{name}.yaml").read_text("utf-8")
